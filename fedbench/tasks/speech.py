"""Speech recognition, by connectionist temporal classification (CTC) or by a sequence-to-sequence model."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, ctc_loss
from torch.nn.utils.rnn import pad_sequence

from fedbench._internal.progress import track_progress
from fedbench.tasks.base import Task
from fedbench.tasks.transcripts import Answer, count_character_errors, count_word_errors

BLANK = 0
INFERENCE_BATCH_SIZE = 32
SEQUENCE_BATCH_SIZE = 64  # each decoding step reads all of the decoder's weights, so larger batches are faster
SILENCE_THRESHOLD = 5.5  # below the loudest frame, in natural log power (24 dB)
MARGIN_FRAMES = 12  # of silence that is kept at each end
BATCHES_PER_BUCKET = 20  # sorting a whole epoch by length would give the same batches every time


@dataclass(frozen=True)
class Recording:
    """One utterance.

    Attributes:
        speaker: The speaker's ID.
        text: The normalized transcript.
        features: Frames x frequency bands.
        seconds: The duration.
        withheld: Whether it is excluded from training even if the speaker is a member.
        read_waveform: Decodes the audio as mono at 16 kHz. Its `repr` identifies the audio, for cache keys.
        frozen_states: The output of a pretrained recognizer's frozen layers, as steps x channels.
    """

    speaker: str
    text: str
    features: Tensor = field(repr=False)
    seconds: float
    withheld: bool = False
    read_waveform: Callable[[], Tensor] | None = field(default=None, repr=False)
    frozen_states: Tensor | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Speech:
    """A sequence of `recordings`."""

    recordings: Sequence[Recording]

    def __len__(self) -> int:
        return len(self.recordings)

    def __getitem__(self, index: Tensor) -> Speech:
        return Speech([self.recordings[recording_index] for recording_index in index.tolist()])

    def to(self, device: torch.device | str) -> Speech:
        return Speech([replace(recording, features=recording.features.to(device)) for recording in self.recordings])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.recordings[0].features.shape[1:])

    @classmethod
    def join(cls, parts: Sequence[Speech]) -> Speech:
        return cls([recording for part in parts for recording in part.recordings])

    def select_speakers(self, speakers: Collection[str]) -> Speech:
        """Return the recordings of `speakers`, in their stored order."""
        selected = set(speakers)
        return Speech([recording for recording in self.recordings if recording.speaker in selected])

    def group_by_speaker(self) -> dict[str, list[int]]:
        """Return the indices of each speaker's recordings."""
        indices = defaultdict(list)
        for index, recording in enumerate(self.recordings):
            indices[recording.speaker].append(index)
        return dict(indices)

    def partition_by_speaker(self) -> list[Speech]:
        """Return one client per speaker, without the withheld recordings."""
        training = Speech([recording for recording in self.recordings if not recording.withheld])
        return [training[torch.tensor(indices)] for indices in training.group_by_speaker().values()]


@dataclass(frozen=True)
class Batch:
    """Collated recordings.

    Attributes:
        features: Recordings x frames x bands, padded with zeros.
        frame_counts: Each recording's length, on the CPU.
        targets: The symbols of all transcripts, concatenated.
        target_lengths: Each transcript's length, on the CPU.
        recordings: The recordings themselves.
    """

    features: Tensor
    frame_counts: Tensor
    targets: Tensor
    target_lengths: Tensor
    recordings: Sequence[Recording] = ()


@dataclass(frozen=True)
class RecognitionResult:
    """A recognizer's `answer`, and its per-symbol `loss` on the true transcript, which needs white-box access."""

    answer: Answer
    loss: float = 0.0


class SequenceRecognizer(nn.Module, ABC):
    """A pretrained recognizer with its own tokenizer and decoding, which reads `Recording.frozen_states`."""

    @abstractmethod
    def forward(self, recordings: Sequence[Recording]) -> Tensor:
        """Return the loss per token of each of `recordings`."""

    @abstractmethod
    def recognize_batch(self, recordings: Sequence[Recording]) -> list[RecognitionResult]:
        """Decode `recordings` greedily. The confidence is the per-token probability of the transcript."""

    @abstractmethod
    def export_files(self) -> dict[str, bytes]:
        """Return the files of a Hugging Face model directory with the current weights, by name."""


def find_speech_frames(levels: Tensor) -> slice:
    """Return the frames between the leading and trailing silence of `levels`: log power, as frames x bands."""
    loudness = avg_pool1d(levels.logsumexp(1)[None], 5, 1, 2, count_include_pad=False)[0]
    first, last = (loudness > loudness.max() - SILENCE_THRESHOLD).nonzero()[[0, -1], 0].tolist()
    return slice(max(first - MARGIN_FRAMES, 0), last + MARGIN_FRAMES + 1)


def compute_ctc_losses(log_probabilities: Tensor, step_counts: Tensor, batch: Batch) -> Tensor:
    """Return each recording's CTC loss per character. It is 0 for a transcript that is too long for its recording.

    Args:
        log_probabilities: Recordings x steps x symbols.
        step_counts: The number of valid steps of each recording.
        batch: The transcripts.
    """
    inputs, lengths = log_probabilities.transpose(0, 1), batch.target_lengths
    losses = ctc_loss(inputs, batch.targets, step_counts, lengths, BLANK, "none", zero_infinity=True)
    return losses / lengths.clamp(min=1).to(losses.device)


@dataclass(frozen=True)
class Transcription(Task):
    """CTC over the characters of `alphabet`. The quality metrics are `wer` and `cer`, per speaker.

    The model maps (features, frame counts) to (log-probabilities of the blank and the alphabet, step counts). Its
    `training_step` gives the loss of a batch, and may augment it; the per-example loss has no augmentation.
    The model may instead be a `SequenceRecognizer`, which ignores `alphabet`.
    """

    input_type = "speech"
    alphabet: str

    def batches(self, data: Speech, order: Tensor, size: int) -> Iterator[Batch]:
        for bucket in order.split(size * BATCHES_PER_BUCKET):
            groups = _sort_by_length(data, bucket).split(size)
            # `order` decides which batch comes first, so that lengths do not increase through an epoch.
            for indices in sorted(groups, key=lambda group: bucket.tolist().index(int(group[0]))):
                yield self._collate(data[indices])

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(batch.recordings).mean() if isinstance(model, SequenceRecognizer) else model.training_step(batch)

    def compute_per_example_loss(self, model: nn.Module, data: Speech) -> Tensor:
        if isinstance(model, SequenceRecognizer):
            return model(data.recordings)
        batch = self._collate(data)
        log_probabilities, step_counts = model(batch.features, batch.frame_counts)
        return compute_ctc_losses(log_probabilities, step_counts, batch)

    def evaluate(self, model: nn.Module, data: Speech) -> dict[str, Tensor]:
        return compute_error_rates(data, [result.answer for result in self.recognize(model, data)])

    @torch.no_grad()
    def recognize(self, model: nn.Module, data: Speech) -> list[RecognitionResult]:
        """Decode `data` greedily. The confidence is the per-symbol probability of its transcript under `model`."""
        model.eval()
        if isinstance(model, SequenceRecognizer):
            recognize_batch, batch_size = model.recognize_batch, SEQUENCE_BATCH_SIZE
        else:
            recognize_batch, batch_size = partial(self._recognize_ctc_batch, model), INFERENCE_BATCH_SIZE
        results: dict[int, RecognitionResult] = {}
        batches = _sort_by_length(data, torch.arange(len(data))).split(batch_size) if len(data) else ()
        for indices in track_progress(batches, "transcribing"):
            results.update(zip(indices.tolist(), recognize_batch(data[indices].recordings), strict=True))
        return [results[index] for index in range(len(data))]

    def _recognize_ctc_batch(self, model: nn.Module, recordings: Sequence[Recording]) -> list[RecognitionResult]:
        device = next(model.parameters()).device
        batch = self._collate(Speech(recordings).to(device))
        output, step_counts = model(batch.features, batch.frame_counts)
        best_paths = zip(output.argmax(-1).cpu(), step_counts, strict=True)
        collapsed = [path[:step_count].unique_consecutive() for path, step_count in best_paths]
        decoded = [path[path != BLANK] for path in collapsed]
        lengths = torch.tensor(list(map(len, decoded)))
        predicted = replace(batch, targets=torch.cat(decoded).to(device), target_lengths=lengths)
        confidences = compute_ctc_losses(output, step_counts, predicted).neg().exp().clamp(max=1).tolist()
        losses = compute_ctc_losses(output, step_counts, batch).tolist()
        texts = ["".join(self.alphabet[symbol - 1] for symbol in symbols.tolist()) for symbols in decoded]
        return [
            RecognitionResult(Answer(" ".join(text.split()), confidence), loss)
            for text, confidence, loss in zip(texts, confidences, losses, strict=True)
        ]

    def _collate(self, data: Speech) -> Batch:
        features = pad_sequence([recording.features for recording in data.recordings], batch_first=True).float()
        targets = [self.alphabet.index(char) + 1 for recording in data.recordings for char in recording.text]
        return Batch(
            features,
            torch.tensor([len(recording.features) for recording in data.recordings]),
            torch.tensor(targets, dtype=torch.long, device=features.device),
            torch.tensor([len(recording.text) for recording in data.recordings]),
            data.recordings,
        )


def compute_error_rates(data: Speech, answers: Sequence[Answer]) -> dict[str, Tensor]:
    """Return `wer` and `cer` for each speaker in `data`: the edit distance of `answers` over the reference length."""
    rates: dict[str, list[float]] = {"wer": [], "cer": []}
    for indices in data.group_by_speaker().values():
        references = [data.recordings[index].text for index in indices]
        hypotheses = [answers[index].text for index in indices]
        word_count, character_count = sum(len(text.split()) for text in references), sum(map(len, references))
        rates["wer"].append(sum(map(count_word_errors, references, hypotheses, strict=True)) / max(word_count, 1))
        rates["cer"].append(
            sum(map(count_character_errors, references, hypotheses, strict=True)) / max(character_count, 1)
        )
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in rates.items()}


def _sort_by_length(data: Speech, indices: Tensor) -> Tensor:
    frame_counts = torch.tensor([len(data.recordings[index].features) for index in indices.tolist()])
    return indices[frame_counts.argsort(stable=True)]
