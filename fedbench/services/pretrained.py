"""Speech models from the Hugging Face Hub or a directory. Only safetensors are read, and no model code is run."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForCTC, AutoModelForSpeechSeq2Seq

from fedbench._internal.cache import compute_code_digest, compute_fingerprint, read_text_entry, write_text_entry
from fedbench._internal.progress import track_progress
from fedbench._internal.provenance import record_resolved_setting
from fedbench.data.speech.audio import SAMPLE_RATE, read_audio
from fedbench.data.speech.corpus import Utterance
from fedbench.errors import UserError
from fedbench.models.loading import EXTRACTOR_FILES, LOAD_ERRORS, load_network, load_preprocessor, load_tokenizer
from fedbench.models.model_files import locate_model, record_snapshot
from fedbench.models.whisper import CONFIG_KEY
from fedbench.services.decoding import CtcDecoder, Seq2SeqDecoder, UnpaddedWhisperDecoder, transcribe_in_chunks
from fedbench.tasks.transcripts import Answer

MODEL_FILES = ["*.json", "*.txt", "*.model", "model.safetensors", "model-*.safetensors", "adapter_model.safetensors"]
TRAINING_ONLY_WEIGHTS = ("masked_spec_embed",)  # weights that released models often lack
BATCH_SIZE = 32  # recordings in memory at once; an interrupted run loses at most one batch


@dataclass(frozen=True)
class CachedRecognizer:
    """A recognizer that calls `transcribe` only for waveforms without an entry in `directory`, this model's cache."""

    transcribe: Callable[[Sequence[Tensor]], list[Answer]]
    directory: Path

    def __call__(self, utterances: Sequence[Utterance]) -> list[Answer]:
        starts = track_progress(range(0, len(utterances), BATCH_SIZE), "transcribing")
        return [answer for start in starts for answer in self._transcribe_batch(utterances[start : start + BATCH_SIZE])]

    def _transcribe_batch(self, utterances: Sequence[Utterance]) -> list[Answer]:
        waveforms = [read_audio(utterance) for utterance in utterances]
        paths = [self.directory / f"{compute_fingerprint([waveform])}.txt" for waveform in waveforms]
        entries = {path: entry for path in paths if (entry := read_text_entry(path)) is not None}
        if missing := {path: waveform for path, waveform in zip(paths, waveforms, strict=True) if path not in entries}:
            for path, answer in zip(missing, self.transcribe(list(missing.values())), strict=True):
                entries[path] = json.dumps(asdict(answer))
                write_text_entry(path, entries[path])
        return [Answer(**json.loads(entries[path])) for path in paths]


def open_pretrained(
    spec: str, device: torch.device, cache: Path, language: str | None, setting: str
) -> CachedRecognizer:
    """Load the model that `spec` names. The parameters are those of `open_recogniser`."""
    try:
        directory = _resolve_directory(spec)
        with _isolate_transformers():
            decoder = load_decoder(directory, device, language)
    except LOAD_ERRORS as error:
        raise UserError(
            f"{setting}={spec} should be a CTC or sequence-to-sequence speech model with safetensors weights, on the "
            f"Hugging Face Hub or in a directory (or else file.py:function, or a .csv): {error}"
        ) from error

    record_resolved_setting(f"{setting}.dtype", "bfloat16" if decoder.bfloat16 else "float32")

    def transcribe(waveforms: Sequence[Tensor]) -> list[Answer]:
        try:
            with _isolate_transformers():
                return transcribe_in_chunks(decoder, waveforms)
        except ValueError as error:  # such as a language that the model does not know
            raise UserError(f"{setting}={spec} cannot transcribe: {error}") from error

    model_digest = locate_model(str(directory)).compute_digest()
    key = [model_digest, compute_code_digest(), device.type, decoder.bfloat16, language]
    return CachedRecognizer(transcribe, cache / "answers" / compute_fingerprint(key))


def load_decoder(
    directory: Path, device: torch.device, language: str | None
) -> CtcDecoder | Seq2SeqDecoder | UnpaddedWhisperDecoder:
    """Load the model in `directory` onto `device`. `language` applies to a multilingual Whisper model."""
    files = locate_model(str(directory))
    base = files.base or files
    config = AutoConfig.from_pretrained(base.name, revision=base.revision, trust_remote_code=False)
    model_class = AutoModelForSpeechSeq2Seq if config.is_encoder_decoder else AutoModelForCTC
    model = load_network(
        model_class, files, unused_suffixes=TRAINING_ONLY_WEIGHTS, dtype=torch.float32, use_safetensors=True
    )
    extractor = load_preprocessor(AutoFeatureExtractor, files, EXTRACTOR_FILES)
    if extractor.sampling_rate != SAMPLE_RATE:
        raise ValueError(f"it takes {extractor.sampling_rate} Hz audio, not {SAMPLE_RATE} Hz.")
    if hasattr(config, CONFIG_KEY):
        return UnpaddedWhisperDecoder(model.to(device).eval(), extractor, load_tokenizer(files), False, language)
    # Without native CPU instructions, bfloat16 is slower than float32.
    use_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    decoder_class = Seq2SeqDecoder if config.is_encoder_decoder else CtcDecoder
    return decoder_class(model.to(device).eval(), extractor, load_tokenizer(files), use_bfloat16, language)


def _resolve_directory(spec: str) -> Path:
    if (directory := Path(spec).expanduser()).is_dir():
        return directory
    snapshot = Path(snapshot_download(spec, allow_patterns=MODEL_FILES, ignore_patterns="*/*"))
    record_snapshot(snapshot)
    return snapshot


@contextmanager
def _isolate_transformers() -> Iterator[None]:
    """Suppress the library's warnings, and restore the RNG state so that a run does not depend on cache hits."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
