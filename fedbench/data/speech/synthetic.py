"""A synthetic speech corpus. Each letter is a vowel-like sound, and each speaker has distinct voice parameters."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import soundfile

from fedbench._internal.cache import compute_fingerprint
from fedbench.data.file_cache import build_directory_once
from fedbench.data.speech.audio import SAMPLE_RATE
from fedbench.data.speech.corpus import Corpus, Utterance, build_corpus

FORMANTS = {  # Hz
    "a": (800, 1300),
    "e": (500, 2000),
    "i": (300, 2600),
    "o": (500, 900),
    "k": (1600, 3200),
    "m": (250, 1300),
    "s": (4000, 5800),
    "t": (2600, 4400),
}
SYLLABLES = [consonant + vowel for consonant in "kmst" for vowel in "aeio"]
WORD_COUNT, SYLLABLE_COUNTS = 3, (1, 2)
LETTER_SECONDS = 0.085
SUBSTITUTION_RATE = 0.25  # of letters that get a random sound, so that only memorization gives zero error
WAVETABLE_LENGTH = 1024
CREDIT = "Synthetic sounds made by fedbench; not speech."


@dataclass(frozen=True)
class Voice:
    """A speaker's `pitch` in Hz, `formant_scale` and `speed` factors, and the standard deviation of added `noise`."""

    pitch: float
    formant_scale: float
    speed: float
    noise: float

    def build_wavetable(self, letter: str) -> np.ndarray:
        """Return one period of the sound of `letter`."""
        harmonics = self.pitch * np.arange(int(0.45 * SAMPLE_RATE / self.pitch))
        centers = self.formant_scale * np.array(FORMANTS[letter])[:, None]
        amplitudes = np.exp(-(((harmonics - centers) / (120 + 0.08 * centers)) ** 2)).sum(0)
        amplitudes[0] = 0
        waveform = np.fft.irfft(amplitudes, WAVETABLE_LENGTH)
        return waveform / np.abs(waveform).max()

    def synthesize_letter(self, wavetable: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Play `wavetable` for the duration of one letter, with jitter from `rng`."""
        length = int(SAMPLE_RATE * LETTER_SECONDS * rng.uniform(0.85, 1.15) / self.speed)
        step = WAVETABLE_LENGTH * self.pitch * rng.uniform(0.97, 1.03) / SAMPLE_RATE
        envelope = np.minimum(1, 6 * (1 - np.abs(np.linspace(-1, 1, length))))
        return 0.5 * envelope * wavetable[(step * np.arange(length)).astype(int) % WAVETABLE_LENGTH]


def generate_corpus(cache: Path, speaker_count: int, recording_count: int, seed: int) -> Corpus:
    """Generate `recording_count` utterances for each of `speaker_count` speakers from `seed`, as files in `cache`."""
    version = compute_fingerprint([Path(__file__).read_bytes(), SAMPLE_RATE, np.__version__])[:16]
    directory = cache / "speech" / f"synthetic-{version}-{speaker_count}x{recording_count}-{seed}"
    by_speaker: list[list[Utterance]] = [[] for _ in range(speaker_count)]
    for speaker, utterances in enumerate(by_speaker):
        rng = np.random.default_rng([seed, speaker, 0])
        for index in range(recording_count):
            words = ["".join(rng.choice(SYLLABLES, count)) for count in rng.choice(SYLLABLE_COUNTS, WORD_COUNT)]
            name = f"s{speaker:03}_{index:03}"
            utterances.append(Utterance(name, f"s{speaker:03}", " ".join(words), directory / f"{name}.wav"))
    build_directory_once(directory, partial(_write_audio_files, by_speaker, seed))
    return build_corpus(chain.from_iterable(by_speaker), directory, CREDIT)


def _write_audio_files(by_speaker: list[list[Utterance]], seed: int, directory: Path) -> None:
    for speaker, utterances in enumerate(by_speaker):
        rng = np.random.default_rng([seed, speaker, 1])
        voice = Voice(rng.uniform(90, 260), rng.uniform(0.82, 1.2), rng.uniform(0.8, 1.25), rng.uniform(0.003, 0.03))
        wavetables = {letter: voice.build_wavetable(letter) for letter in FORMANTS} | {" ": np.zeros(WAVETABLE_LENGTH)}
        for utterance in utterances:
            letters = [
                str(rng.choice(list(FORMANTS))) if letter != " " and rng.random() < SUBSTITUTION_RATE else letter
                for letter in f" {utterance.text} "
            ]
            waveform = np.concatenate([voice.synthesize_letter(wavetables[letter], rng) for letter in letters])
            waveform += rng.normal(0, voice.noise, len(waveform))
            with (directory / utterance.path.name).open("wb") as file:  # given a path, soundfile calls fsync
                soundfile.write(file, waveform, SAMPLE_RATE, format="WAV")
