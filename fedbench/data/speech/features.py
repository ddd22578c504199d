"""Log-mel features, with one cache entry per speaker."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path

import soundfile
import torch
from torch import Tensor
from torch.nn.functional import pad
from torchaudio.transforms import MelSpectrogram

from fedbench._internal.cache import load_or_compute
from fedbench.data.file_cache import compute_file_digest
from fedbench.data.speech.audio import SAMPLE_RATE, read_audio
from fedbench.data.speech.corpus import Utterance
from fedbench.tasks.speech import Recording, Speech, find_speech_frames
from fedbench.tasks.transcripts import normalize_text

BAND_COUNT, WINDOW_LENGTH, HOP_LENGTH = 40, 400, 160
DYNAMIC_RANGE = 16.0

_spectrogram = MelSpectrogram(SAMPLE_RATE, WINDOW_LENGTH, hop_length=HOP_LENGTH, n_mels=BAND_COUNT)


class WaveformReader:
    """Decodes `utterance` when called. Its `repr` is `key`, so that a cache key covers the audio and not its path."""

    def __init__(self, utterance: Utterance, key: object) -> None:
        self.utterance, self.key = utterance, key

    def __call__(self) -> Tensor:
        return read_audio(self.utterance)

    def __repr__(self) -> str:
        return repr(self.key)


def compute_log_mels(samples: Tensor) -> Tensor:
    """Return standardized log-mel features of `samples` as frames x bands, with silence trimmed from both ends."""
    levels = (_spectrogram(pad(samples, (0, max(WINDOW_LENGTH - len(samples), 0)))) + 1e-6).log().T
    levels = levels[find_speech_frames(levels)]
    levels = levels.clamp(min=levels.max() - DYNAMIC_RANGE)
    return (levels - levels.mean()) / levels.std().clamp(min=0.1)


def load_speech(utterances: Sequence[Utterance], cache: Path) -> Speech:
    """Return the features and normalized transcripts of `utterances`, in order. Features are stored in `cache`."""
    paths = list({utterance.path for utterance in utterances})
    speakers = [list(group) for _, group in groupby(utterances, lambda utterance: utterance.speaker)]
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        digests = dict(zip(paths, pool.map(_compute_digest, paths), strict=True))
        return Speech.join(list(pool.map(partial(_load_speaker, digests=digests, cache=cache), speakers)))


def _load_speaker(utterances: list[Utterance], digests: dict[Path, str | None], cache: Path) -> Speech:
    def compute_features() -> dict[str, Tensor]:
        waveforms = [read_audio(utterance) for utterance in utterances]
        features = [compute_log_mels(waveform).half() for waveform in waveforms]
        return {
            "features": torch.cat(features),
            "frames": torch.tensor(list(map(len, features))),
            "samples": torch.tensor(list(map(len, waveforms))),
        }

    sources = [(digests[item.path], item.span, item.channel, item.max_sample_rate) for item in utterances]
    keys = [(soundfile.__libsndfile_version__, source) for source in sources]
    entry = load_or_compute(cache / "speech" / "features", keys, compute_features)
    parts = zip(utterances, keys, entry["features"].split(entry["frames"].tolist()), entry["samples"], strict=True)
    recordings = [
        Recording(
            utterance.speaker,
            normalize_text(utterance.text),
            features,
            int(sample_count) / SAMPLE_RATE,
            read_waveform=WaveformReader(utterance, key),
        )
        for utterance, key, features, sample_count in parts
    ]
    return Speech(recordings)


def _compute_digest(path: Path) -> str | None:
    """Hash the content, so that a copied cache stays valid. An unreadable file is reported when it is decoded."""
    try:
        return compute_file_digest(path)
    except OSError:
        return None
