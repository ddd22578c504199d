"""Loading a Hugging Face model with no parameter left at a random value. Code that comes with it is never run."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf.runtime_version import VersionError
from safetensors import SafetensorError
from transformers import AutoTokenizer

from fedbench._internal.wording import abbreviate_list
from fedbench.models.model_files import ADAPTER_CONFIG, ModelFiles, find_optional_file

# What the libraries raise for a missing, damaged or mismatched model.
LOAD_ERRORS = (OSError, EOFError, ValueError, ImportError, RuntimeError, SafetensorError, UnpicklingError)
EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_network(auto_class: Any, files: ModelFiles, *, unused_suffixes: tuple[str, ...] = (), **options: Any) -> Any:
    """Load a model, with its adapter merged into the weights if `files` is a PEFT adapter.

    Args:
        auto_class: The transformers class to load with, such as `AutoModelForCausalLM`.
        files: The result of `locate_model`.
        unused_suffixes: Suffixes of the names of parameters that inference does not use, which may be missing.
        options: Keyword arguments for `from_pretrained`.
    """
    base = files.base or files
    with _hide_adapter(base) as source:
        network, loading_info = auto_class.from_pretrained(
            source, revision=base.revision, trust_remote_code=False, output_loading_info=True, **options
        )
    check_missing_weights([name for name in loading_info["missing_keys"] if not name.endswith(unused_suffixes)])
    if files.base is None:
        return network
    from fedbench.models.peft_adapters import merge_adapter  # PEFT takes seconds to import

    return merge_adapter(network, files)


def load_preprocessor(auto_class: Any, files: ModelFiles, file_names: Collection[str]) -> Any:
    """Load a tokenizer or feature extractor: an adapter's own if it has one of `file_names`, else its base model's."""
    if files.base and not any(find_optional_file(files.name, name, files.revision) for name in file_names):
        files = files.base
    return auto_class.from_pretrained(files.name, revision=files.revision, trust_remote_code=False)


def load_tokenizer(files: ModelFiles) -> Any:
    """Load the tokenizer of `files`. Raise a ValueError if it has no vocabulary."""
    _import_sentencepiece_schema()
    vocabulary_files = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
    tokenizer = load_preprocessor(AutoTokenizer, files, vocabulary_files)
    # Without a vocabulary file, transformers builds a tokenizer of special tokens alone.
    if not tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), "▁"}:
        raise ValueError("it has no tokenizer files. Save them beside it with tokenizer.save_pretrained().")
    return tokenizer


def describe_load_error(error: Exception) -> str:
    """Return the message of `error`, one of `LOAD_ERRORS`, as one line of bounded length."""
    return " ".join(str(error).split())[:500] or type(error).__name__


def check_missing_weights(missing_names: Collection[str]) -> None:
    """Raise a ValueError if a checkpoint lacks the parameters `missing_names`."""
    if missing_names:
        raise ValueError(f"it has no weights for {abbreviate_list(sorted(missing_names), 1)}, which would be random.")


def _import_sentencepiece_schema() -> None:
    """Make the schema of `tokenizer.model` importable beside Flower.

    sentencepiece 0.2.3 generates it for protobuf 7, and Flower 1.47 requires protobuf<7. transformers ships the same
    schema without a version check, but uses it only if sentencepiece is not installed.
    """
    name = "sentencepiece.sentencepiece_model_pb2"
    try:
        import_module(name)
    except VersionError:
        sys.modules[name] = import_module("transformers.utils.sentencepiece_model_pb2_new")


@contextmanager
def _hide_adapter(files: ModelFiles) -> Iterator[str]:
    """Yield a source without an adapter. Given one, transformers does not report the base model's missing weights."""
    if not (files.directory / ADAPTER_CONFIG).exists():
        yield files.name
        return
    with TemporaryDirectory() as directory:
        for path in files.directory.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(directory, path.name).symlink_to(path)
        yield directory
