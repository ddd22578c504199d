"""Loading Whisper for fine-tuning, and caching the output of its frozen layers."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoFeatureExtractor, WhisperForConditionalGeneration

from fedbench._internal.cache import load_or_compute
from fedbench._internal.progress import track_progress
from fedbench.errors import UserError
from fedbench.models.loading import (
    EXTRACTOR_FILES,
    LOAD_ERRORS,
    describe_load_error,
    load_network,
    load_preprocessor,
    load_tokenizer,
)
from fedbench.models.model_files import locate_model
from fedbench.models.whisper import WhisperRecognizer
from fedbench.tasks.speech import Recording, Speech


def load_whisper(name: str, frozen_layer_count: int, language: str) -> WhisperRecognizer:
    """Load the model `name`, a hub ID or a directory. The other parameters are those of `WhisperRecognizer`."""
    try:
        files = locate_model(name)
        base = files.base or files
        config = AutoConfig.from_pretrained(base.name, revision=base.revision, trust_remote_code=False)
        if config.model_type != "whisper":
            raise ValueError(f"its model_type is {config.model_type}.")
        network = load_network(WhisperForConditionalGeneration, files, dtype=torch.float32, attn_implementation="sdpa")
        extractor = load_preprocessor(AutoFeatureExtractor, files, EXTRACTOR_FILES)
        return WhisperRecognizer(
            network, extractor, load_tokenizer(files), frozen_layer_count, language, files.compute_digest()
        )
    except LOAD_ERRORS as error:
        raise UserError(
            f"model.name={name} should name a Whisper model, on the hub or in a directory, that suits the other "
            f"model settings: {describe_load_error(error)}"
        ) from error


def build_state_loader(model: WhisperRecognizer, cache: Path) -> Callable[[Speech], Speech]:
    """Return a function that sets `frozen_states` in each recording, from the directory `cache` or from `model`."""
    model_key = [model.files_digest, model.frozen_layer_count, model.network.device.type]
    loaded: dict[str, Tensor] = {}  # a recording in several sets is held in memory once

    def attach_states(recording: Recording) -> Recording:
        if (read_waveform := recording.read_waveform) is None:
            raise UserError("A pretrained recognizer needs audio, but the dataset sets no Recording.read_waveform.")
        if recording.seconds > model.max_seconds:
            raise UserError(
                f"Speaker {recording.speaker} has a recording of {recording.seconds:.1f} s, and Whisper trains on at "
                f"most {model.max_seconds} s. Cut it into utterances, or list them in a Kaldi segments file."
            )
        if (audio_key := repr(read_waveform)) not in loaded:
            entry = load_or_compute(
                cache / "speech" / "frozen_states",
                [model_key, audio_key],
                lambda: {"states": model.compute_frozen_states(read_waveform())},
            )
            loaded[audio_key] = entry["states"].clone()  # an entry may keep its file mapped
        return replace(recording, frozen_states=loaded[audio_key])

    return lambda speech: Speech(list(map(attach_states, track_progress(speech.recordings, "frozen layers"))))
