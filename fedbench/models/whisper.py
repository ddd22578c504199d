"""Whisper, with the first layers of its encoder frozen so that their output can be cached.

Whisper pads every recording to 30 s, which multiplies the cost of a short utterance by about ten. Here the encoder
gets the recording alone, without the silence at its ends, and fine-tuning adapts the model to that. transformers
supports neither a shorter input nor a mask over the encoder's output, so this module calls the layers.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, gelu, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from fedbench.errors import UserError
from fedbench.tasks.speech import RecognitionResult, Recording, SequenceRecognizer, find_speech_frames
from fedbench.tasks.transcripts import Answer, Hypothesis, normalize_text

CONFIG_KEY = "fedbench_unpadded"  # in a saved config.json: the `frozen_layer_count` and `language` of fine-tuning
MIN_SAMPLE_COUNT = 3200  # exceeds the spectrogram's window
LOG_POWER_PER_UNIT = 4 * math.log(10)  # of the features, which are a quarter of the decimal logarithm
EXTRA_TOKENS, STEPS_PER_TOKEN = 8, 6  # the limit of a transcript: 8 tokens per second is well above fast speech


class WhisperRecognizer(SequenceRecognizer):
    """Trains the decoder's layers, and the encoder's layers after the first `frozen_layer_count`.

    Args:
        network: A `WhisperForConditionalGeneration` with scaled dot-product attention.
        extractor: Its feature extractor.
        tokenizer: Its tokenizer.
        frozen_layer_count: The number of encoder layers that are not trained.
        language: The language code for a multilingual model, such as `en`.
        files_digest: Identifies the files that the model was loaded from, for cache keys.

    Raises:
        ValueError: The model has fewer encoder layers than `frozen_layer_count`, or does not know `language`.
    """

    def __init__(
        self,
        network: Any,
        extractor: Any,
        tokenizer: Any,
        frozen_layer_count: int,
        language: str,
        files_digest: str = "",
    ) -> None:
        super().__init__()
        if frozen_layer_count > (layer_count := network.config.encoder_layers):
            raise ValueError(f"frozen_layers={frozen_layer_count} exceeds its {layer_count} encoder layers.")
        self.network, self.frozen_layer_count, self.language = network, frozen_layer_count, language
        self.files_digest, self.max_seconds = files_digest, extractor.chunk_length
        # `deepcopy` does not copy functions, so copies of this module share the preprocessors.
        self._get_extractor, self._get_tokenizer = lambda: extractor, lambda: tokenizer
        self._prompt = _build_prompt(network.generation_config, language)
        self._end_token: int = network.config.eos_token_id
        encoder, decoder = network.model.encoder, network.model.decoder
        network.requires_grad_(False)
        for module in (encoder.layers[frozen_layer_count:], decoder.layers, decoder.layer_norm):
            module.requires_grad_()

    def extra_repr(self) -> str:
        return f"files={self.files_digest}, frozen_layer_count={self.frozen_layer_count}, prompt={self._prompt}"

    @torch.no_grad()
    def compute_frozen_states(self, waveform: Tensor) -> Tensor:
        """Return the frozen layers' output for `waveform`, of at most `max_seconds`, as steps x channels in float16."""
        extractor, encoder = self._get_extractor(), self.network.model.encoder
        samples = pad(waveform, (0, max(MIN_SAMPLE_COUNT - len(waveform), 0))).numpy()
        inputs = extractor(samples, sampling_rate=extractor.sampling_rate, padding="longest", return_tensors="pt")
        features = inputs.input_features[:, :, find_speech_frames(inputs.input_features[0].T * LOG_POWER_PER_UNIT)]
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(features.to(self.network.device))))).mT
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        for layer in encoder.layers[: self.frozen_layer_count].eval():
            hidden = layer(hidden, None)
        return hidden[0].half()

    def forward(self, recordings: Sequence[Recording]) -> Tensor:
        memory, mask = self._encode_states(_get_states(recordings))
        return self._compute_losses(recordings, memory, mask, None)

    def recognize_batch(self, recordings: Sequence[Recording]) -> list[RecognitionResult]:
        memory, mask = self._encode_states(_get_states(recordings))
        cross_attention_cache = DynamicCache()
        losses = self._compute_losses(recordings, memory, mask, cross_attention_cache).tolist()
        return [
            RecognitionResult(Answer(normalize_text(text), math.exp(fmean(log_probabilities))), loss)
            for (text, log_probabilities), loss in zip(
                self._generate(memory, mask, cross_attention_cache), losses, strict=True
            )
        ]

    @torch.no_grad()
    def decode_waveforms(self, waveforms: Sequence[Tensor]) -> list[Hypothesis]:
        """Decode `waveforms` greedily, as one batch."""
        return self._generate(*self._encode_states(list(map(self.compute_frozen_states, waveforms))), DynamicCache())

    def export_files(self) -> dict[str, bytes]:
        with TemporaryDirectory() as directory:
            options = {"frozen_layer_count": self.frozen_layer_count, "language": self.language}
            self.network.config.update({CONFIG_KEY: options})
            for part in (self.network, self._get_extractor(), self._get_tokenizer()):
                part.save_pretrained(directory)
            return {path.name: path.read_bytes() for path in sorted(Path(directory).iterdir())}

    def _encode_states(self, states: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the encoder's padded output, and the attention mask of its valid steps."""
        encoder, outputs = self.network.model.encoder, []
        for recording_states in states:  # one recording fills a matrix product, so padding would only add work
            hidden = recording_states[None].to(self.network.device, torch.float32)
            for layer in encoder.layers[self.frozen_layer_count :]:
                hidden = layer(hidden, None)
            outputs.append(encoder.layer_norm(hidden[0]))
        memory = pad_sequence(outputs, batch_first=True)
        mask = torch.arange(memory.shape[1]) < torch.tensor(list(map(len, outputs)))[:, None]
        return memory, mask[:, None, None].to(memory.device)

    def _run_decoder(self, tokens: Tensor, memory: Tensor, mask: Tensor, cache: EncoderDecoderCache | None) -> Tensor:
        """Return the hidden states of `tokens`: either the start of each sequence, or one token after `cache`."""
        decoder, offset = self.network.model.decoder, 0 if cache is None else cache.get_seq_length()
        hidden = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[offset : offset + tokens.shape[1]]
        for layer in decoder.layers:
            hidden = layer(hidden, None, memory, mask, cache)  # without a mask, self-attention is causal
        return decoder.layer_norm(hidden)

    def _compute_losses(
        self, recordings: Sequence[Recording], memory: Tensor, mask: Tensor, cross_attention_cache: DynamicCache | None
    ) -> Tensor:
        rows = [torch.tensor(self._tokenize_text(recording.text)) for recording in recordings]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1).to(memory.device)
        cache = None if cross_attention_cache is None else EncoderDecoderCache(DynamicCache(), cross_attention_cache)
        hidden = self._run_decoder(tokens[:, :-1].clamp(min=0), memory, mask, cache)[:, len(self._prompt) - 1 :]
        labels = tokens[:, len(self._prompt) :]
        is_label = labels >= 0
        losses = cross_entropy(self.network.proj_out(hidden[is_label]), labels[is_label], reduction="none")
        return losses.new_zeros(labels.shape).masked_scatter(is_label, losses).sum(1) / is_label.sum(1)

    def _tokenize_text(self, text: str) -> list[int]:
        words = self._get_tokenizer().encode(f" {text}", add_special_tokens=False) if text else []
        tokens = [*self._prompt, *words, self._end_token]
        if len(tokens) > (limit := self.network.config.max_target_positions):
            raise UserError(f"The text '{text[:40]}...' has {len(tokens)} tokens, and Whisper takes at most {limit}.")
        return tokens

    def _generate(self, memory: Tensor, mask: Tensor, cross_attention_cache: DynamicCache) -> list[Hypothesis]:
        """Decode greedily. A finished row leaves the batch, so that one repetition loop does not delay the others."""
        cache = EncoderDecoderCache(DynamicCache(), cross_attention_cache)
        max_length = self.network.config.max_target_positions - len(self._prompt)
        limits = (EXTRA_TOKENS + mask.flatten(1).sum(1) // STEPS_PER_TOKEN).clamp(max=max_length)
        rows = torch.arange(len(memory), device=memory.device)
        tokens = torch.tensor([self._prompt] * len(rows), device=memory.device)
        outputs: list[list[int]] = [[] for _ in rows]
        log_probabilities: list[list[float]] = [[] for _ in rows]
        for length in range(1, max_length + 1):
            hidden = self._run_decoder(tokens, memory, mask, cache)[:, -1]
            scores, best = self.network.proj_out(hidden).log_softmax(1).max(1)
            for row, token, score in zip(rows.tolist(), best.tolist(), scores.tolist(), strict=True):
                outputs[row].append(token)
                log_probabilities[row].append(score)
            active = ((best != self._end_token) & (limits[rows] > length)).nonzero()[:, 0]
            if not len(active):
                break
            if len(active) < len(rows):
                cache.batch_select_indices(active)
                rows, mask = rows[active], mask[active]
            tokens = best[active, None]
        texts = self._get_tokenizer().batch_decode(
            outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return list(map(Hypothesis, texts, log_probabilities, strict=True))


def _build_prompt(generation_config: Any, language: str) -> list[int]:
    """Return the tokens that ask for a transcript in `language` without timestamps."""
    start = generation_config.decoder_start_token_id
    if (no_timestamps := getattr(generation_config, "no_timestamps_token_id", None)) is None:
        raise ValueError("it has no generation_config.json with no_timestamps_token_id.")
    if not getattr(generation_config, "is_multilingual", False):
        return [start, no_timestamps]
    if (language_token := generation_config.lang_to_id.get(f"<|{language}|>")) is None:
        raise ValueError(f"language={language} is not one of its language codes, such as en.")
    return [start, language_token, generation_config.task_to_id["transcribe"], no_timestamps]


def _get_states(recordings: Sequence[Recording]) -> list[Tensor]:
    states = [recording.frozen_states for recording in recordings if recording.frozen_states is not None]
    if len(states) < len(recordings):
        raise UserError("A pretrained recognizer can be a shadow model only if model= selects it as the target too.")
    return states
