"""Decoding audio of any supported format, sample rate and channel count."""

import math
from fractions import Fraction

import numpy as np
import soundfile
import torch
from torch import Tensor
from torchaudio.functional import resample

from fedbench._internal.files import check_size
from fedbench.data.speech.audio_integrity import check_decoded_audio, open_audio
from fedbench.data.speech.corpus import Utterance
from fedbench.errors import UserError

SAMPLE_RATE = 16_000
MAX_SECONDS = 30 * 60
MAX_DECODED_BYTES = 2**31  # exceeds half an hour of stereo at 96 kHz
MIN_RATE, MAX_RATE = 1_000, 768_000
OVERSHOOT_SECONDS = 0.5  # how far a segment may run past the end of its file, as in Kaldi
MAX_PHASES = 1_000  # of the resampling filter; enough to be exact at every standard rate


def read_audio(utterance: Utterance) -> Tensor:
    """Return the audio of `utterance` as mono float32 samples at `SAMPLE_RATE`. This function is thread-safe."""
    path = utterance.path
    try:
        if not path.is_file():
            raise UserError(f"The recording {path} is missing.")
        with open_audio(path) as (file, frame_count):
            rate = file.samplerate
            start, stop = _get_frame_range(utterance, frame_count, rate)
            size = (stop - start) * file.channels * np.float32().nbytes
            check_size(f"Decoded, {path}", size, MAX_DECODED_BYTES, "Save it as mono at 16 kHz.")
            if start:
                file.seek(start)
            channels = file.read(stop - start, dtype="float32", always_2d=True)
            check_decoded_audio(path, file, channels, stop - start)
    except (OSError, TypeError, soundfile.SoundFileError) as error:  # TypeError: a headerless .raw file
        reason = getattr(error, "error_string", error)
        raise UserError(
            f"{path} is not a readable WAV, FLAC, Ogg, MP3 or uncompressed SPHERE file: {reason}"
        ) from error
    if (channel := utterance.channel) is not None:
        if channel >= channels.shape[1]:
            raise UserError(f"{utterance.name} is channel {channel + 1} of {path}, which has {channels.shape[1]}.")
        channels = channels[:, [channel]]
    peak = float(np.abs(channels).max(initial=0))
    if not math.isfinite(peak):
        raise UserError(f"{path} is damaged: some of its samples are NaN or infinite.")
    # Floating-point files can hold any level, and a power spectrum would overflow.
    samples = torch.from_numpy((channels / max(peak, 1)).mean(1))
    if (max_rate := utterance.max_sample_rate) and max_rate < min(rate, SAMPLE_RATE):
        samples, rate = _resample_audio(samples, rate, max_rate), max_rate
    return _resample_audio(samples, rate, SAMPLE_RATE)


def _get_frame_range(utterance: Utterance, frame_count: int, rate: int) -> tuple[int, int]:
    """Return the first and the end frame to decode, computed from the header alone."""
    path, duration = utterance.path, frame_count / rate
    if not MIN_RATE <= rate <= MAX_RATE:
        raise UserError(f"{path} declares {rate} Hz. Supported rates are {MIN_RATE} to {MAX_RATE} Hz.")
    start, end = utterance.span or (0, math.inf)
    if start > duration or duration + OVERSHOOT_SECONDS < end < math.inf:
        raise UserError(f"{utterance.name} runs from {start:g} to {end:g} s, but {path} lasts only {duration:g} s.")
    end = min(end, duration)
    if end - start > MAX_SECONDS:
        raise UserError(
            f"{path} declares {end - start:.0f} s of audio, and the limit is {MAX_SECONDS} s per recording. "
            "Cut it into utterances, or list them in a Kaldi segments file."
        )
    return round(start * rate), round(end * rate)


def _resample_audio(samples: Tensor, rate: int, new_rate: int) -> Tensor:
    if not len(samples):
        return samples
    # The exact ratio of an odd rate, such as 44,101, would take a filter of gigabytes.
    ratio = Fraction(rate, new_rate).limit_denominator(MAX_PHASES)
    return resample(samples, ratio.numerator, ratio.denominator)
