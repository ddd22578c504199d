"""Features of recordings that depend on no recognizer. Each function returns a row per recording."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from fedbench.tasks.speech import Recording

NOISE_FRACTION, VOICE_FRACTION = 0.15, 0.5  # the quietest frames measure the noise, and the loudest the voice
SYLLABLE_FRAMES = 5


def compute_spectra(recordings: Sequence[Recording]) -> np.ndarray:
    """Return the mean spectra of the background noise and of the voice in `recordings`."""
    return np.array([torch.cat([part.mean(0) for part in _split_frames(each)]).numpy() for each in recordings])


def compute_dynamics(recordings: Sequence[Recording]) -> np.ndarray:
    """Return the rates and ranges of spectral change in `recordings`, which reveal rooms, codecs and editing."""
    rows = []
    for recording in recordings:
        frames, (noise, voice) = recording.features.float(), _split_frames(recording)
        deltas = (frames.diff(dim=0), frames[SYLLABLE_FRAMES:] - frames[:-SYLLABLE_FRAMES], voice.diff(), noise.diff())
        ranges = (voice.mean() - noise.mean(), frames.mean(1).std(correction=0))
        log_frame_rate = np.log(len(frames) / max(recording.seconds, 0.01))  # lower where silence was trimmed
        rows.append([*(delta.abs().mean().item() for delta in deltas), *map(float, ranges), log_frame_rate])
    return np.nan_to_num(rows)  # a recording can be too short to have deltas


def compute_text_statistics(recordings: Sequence[Recording]) -> np.ndarray:
    """Return the length, speaking rate, word length, and speaker frequency of words and bigrams in `recordings`."""

    def tokenize(text: str) -> tuple[list[str], list[tuple[str, str]]]:
        return text.split(), list(pairwise(f" {text} "))

    uses = {(each.speaker, token) for each in recordings for tokens in tokenize(each.text) for token in tokens}
    speaker_counts = Counter(token for _, token in uses)
    rows = []
    for recording in recordings:
        text = recording.text
        length, seconds, word_count = np.log1p([len(text), recording.seconds, len(text.split())])
        frequencies = [np.mean([np.log(speaker_counts[token]) for token in tokens] or 0) for tokens in tokenize(text)]
        rows.append((length, length - seconds, length - word_count, *frequencies))
    return np.array(rows)


def _split_frames(recording: Recording) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the noise frames and the voice frames."""
    frames = recording.features.float()
    frames = frames[frames.mean(1).argsort()]
    noise_count, voice_count = (max(round(fraction * len(frames)), 1) for fraction in (NOISE_FRACTION, VOICE_FRACTION))
    return frames[:noise_count], frames[-voice_count:]
