"""Greedy decoding with Hugging Face CTC and sequence-to-sequence speech models, in chunks of bounded length."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import LogitsProcessor, LogitsProcessorList
from transformers.modeling_outputs import BaseModelOutput

from fedbench.data.speech.audio import SAMPLE_RATE
from fedbench.models.whisper import CONFIG_KEY, WhisperRecognizer
from fedbench.tasks.transcripts import Answer, Hypothesis

MAX_CHUNK_LENGTH = 30 * SAMPLE_RATE  # Whisper's window; it also bounds the memory of attention
MIN_CHUNK_LENGTH = SAMPLE_RATE // 5  # covers the receptive field of a model's input convolutions
PAUSE_LENGTH, PAUSE_SEARCH_LENGTH = SAMPLE_RATE // 10, 10 * SAMPLE_RATE
BATCH_SIZE = 8
EXTRA_TOKENS = 16
SUBWORDS_PER_SECOND, LETTERS_PER_SECOND = 12, 30  # well above fast speech
MAX_ALPHABET_SIZE = 500  # a larger vocabulary consists of subwords
PROMPT_LENGTH = 4  # Whisper's start, language, task and no-timestamps tokens


def transcribe_in_chunks(
    decode: Callable[[list[Tensor]], list[Hypothesis]], waveforms: Sequence[Tensor]
) -> list[Answer]:
    """Split `waveforms` into chunks, `decode` them, and join the hypotheses into one answer per waveform."""
    chunk_lists = [list(split_waveform(waveform)) for waveform in waveforms]
    hypotheses, answers = iter(decode([chunk for chunks in chunk_lists for chunk in chunks])), []
    for chunks in chunk_lists:
        parts = list(islice(hypotheses, len(chunks)))
        text = " ".join(word for part in parts for word in part.text.split())
        answers.append(Answer(text, math.exp(fmean(value for part in parts for value in part.log_probabilities))))
    return answers


def split_waveform(waveform: Tensor) -> Iterator[Tensor]:
    """Split `waveform` at the quietest point near each `MAX_CHUNK_LENGTH`, so that no word is cut."""
    search_start = MAX_CHUNK_LENGTH - PAUSE_SEARCH_LENGTH
    while len(waveform) > MAX_CHUNK_LENGTH:
        energies = waveform[search_start:MAX_CHUNK_LENGTH].reshape(-1, PAUSE_LENGTH).square().sum(1)
        boundary = search_start + int(energies.argmin()) * PAUSE_LENGTH + PAUSE_LENGTH // 2
        yield waveform[:boundary]
        waveform = waveform[boundary:]
    yield pad(waveform, (0, max(0, MIN_CHUNK_LENGTH - len(waveform))))


@dataclass(frozen=True)
class Decoder:
    """The base of decoders, which map a list of chunks to their hypotheses.

    Attributes:
        model: The Hugging Face model, in evaluation mode.
        extractor: Its feature extractor.
        tokenizer: Its tokenizer.
        bfloat16: Whether to autocast to bfloat16 on the CPU.
        language: The language for a multilingual Whisper model. None detects it.
    """

    model: Any
    extractor: Any
    tokenizer: Any
    bfloat16: bool
    language: str | None

    def extract_features(self, chunk: Tensor) -> dict[str, Tensor]:
        """Return the model's inputs for `chunk`."""
        features = self.extractor(chunk.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        # Some extractors divide by the standard deviation of the features, which is zero for silence.
        return {name: value.nan_to_num(0, 0, 0).to(self.model.device) for name, value in features.items()}

    def _autocast(self) -> torch.autocast:
        """Use only with a batch size of 1: bfloat16 rounding would make a result depend on its batch."""
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16)


class CtcDecoder(Decoder):
    """Decodes one chunk at a time, since padding changes the output of a model that normalizes over time."""

    @torch.no_grad()
    def __call__(self, chunks: list[Tensor]) -> list[Hypothesis]:
        with self._autocast():
            return [self._decode_chunk(chunk) for chunk in chunks]

    def _decode_chunk(self, chunk: Tensor) -> Hypothesis:
        scores, tokens = self.model(**self.extract_features(chunk)).logits[0].float().log_softmax(1).max(1)
        is_speech = tokens != self.tokenizer.pad_token_id  # with blanks, the confidence would measure the pauses
        scores = scores[is_speech] if is_speech.any() else scores
        return Hypothesis(self.tokenizer.decode(tokens.tolist()), scores.tolist())


class UnpaddedWhisperDecoder(Decoder):
    """Decodes with a Whisper model that fedbench fine-tuned, with the input that it was trained on."""

    def __call__(self, chunks: list[Tensor]) -> list[Hypothesis]:
        options = getattr(self.model.config, CONFIG_KEY)
        recognizer = WhisperRecognizer(
            self.model,
            self.extractor,
            self.tokenizer,
            options["frozen_layer_count"],
            self.language or options["language"],
        )
        return recognizer.decode_waveforms(chunks)


class Seq2SeqDecoder(Decoder):
    """Generates at most a number of tokens that grows with the chunk's duration."""

    @torch.no_grad()
    def __call__(self, chunks: list[Tensor]) -> list[Hypothesis]:
        if self.model.config.model_type != "whisper":
            return [self._generate([chunk], **self.extract_features(chunk))[0] for chunk in chunks]
        # Whisper pads every chunk to 30 s, so batching changes no result. Chunks of similar length finish together.
        order = sorted(range(len(chunks)), key=lambda index: len(chunks[index]))
        hypotheses: dict[int, Hypothesis] = {}
        for batch in batched(order, BATCH_SIZE, strict=False):
            hypotheses.update(zip(batch, self._decode_whisper([chunks[index] for index in batch]), strict=True))
        return [hypotheses[index] for index in range(len(chunks))]

    def _decode_whisper(self, chunks: list[Tensor]) -> list[Hypothesis]:
        # Otherwise `generate` would run the encoder twice: to detect the language, and to transcribe.
        features = [self.extract_features(chunk)["input_features"] for chunk in chunks]
        with self._autocast():
            states = torch.cat([self.model.get_encoder()(inputs).last_hidden_state for inputs in features])
        is_multilingual = getattr(self.model.generation_config, "is_multilingual", False)
        return self._generate(
            chunks,
            encoder_outputs=BaseModelOutput(states.float()),
            return_timestamps=False,
            force_unique_generate_call=True,
            **({"task": "transcribe", "language": self.language} if is_multilingual else {}),
        )

    def _generate(self, chunks: list[Tensor], **inputs: Any) -> list[Hypothesis]:
        limits = [self._get_token_limit(chunk) for chunk in chunks]
        recorder = TokenRecorder(limits, self.model.generation_config.eos_token_id)
        processors = LogitsProcessorList([recorder])
        self.model.generate(
            **inputs, do_sample=False, num_beams=1, max_new_tokens=max(limits), logits_processor=processors
        )
        return [
            Hypothesis(self.tokenizer.decode(tokens, skip_special_tokens=True), log_probabilities)
            for tokens, log_probabilities in zip(recorder.tokens, recorder.log_probabilities, strict=True)
        ]

    def _get_token_limit(self, chunk: Tensor) -> int:
        rate = SUBWORDS_PER_SECOND if len(self.tokenizer) > MAX_ALPHABET_SIZE else LETTERS_PER_SECOND
        limit = EXTRA_TOKENS + rate * len(chunk) // SAMPLE_RATE
        max_positions = getattr(self.model.config, "max_target_positions", None)
        return min(limit, max_positions - PROMPT_LENGTH) if max_positions else limit


class TokenRecorder(LogitsProcessor):
    """Records each row's tokens, and ends the row at its entry of `limits`, so that it does not depend on its batch."""

    def __init__(self, limits: list[int], eos_token_id: int | list[int]) -> None:
        self.limits, self.eos_ids = limits, [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id
        self.tokens: list[list[int]] = [[] for _ in limits]
        self.log_probabilities: list[list[float]] = [[] for _ in limits]

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        best_scores, best_tokens = scores.log_softmax(1).max(1)
        for row, (tokens, limit) in enumerate(zip(self.tokens, self.limits, strict=True)):
            if len(tokens) == limit or (tokens and tokens[-1] in self.eos_ids):
                scores[row, self.eos_ids[0]] = torch.inf
            else:
                tokens.append(int(best_tokens[row]))
                self.log_probabilities[row].append(float(best_scores[row]))
        return scores
