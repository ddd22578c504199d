"""Loading weights from tensor files and training checkpoints, without running any code from them."""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fedbench._internal.files import check_size
from fedbench.errors import UserError

StoredTensors = dict[str, Tensor | None] | list[Tensor | None]  # None: a parameter without a gradient

EXTRA_BYTES, BYTES_PER_VALUE = 2**30, 64  # room for float64 weights, an optimizer's state and averaged copies
MAX_NAME_LENGTH = 1000
# The checkpoint keys of Lightning and PyTorch's tutorials. They take precedence over others, such as an EMA copy's.
CONVENTIONAL_KEYS = ("state_dict", "model_state_dict", "model")
MAX_CHECKPOINT_DEPTH = 3
MAX_KEYS_SHOWN = 8

# The types of the hyperparameters and metrics that checkpoints hold next to their weights.
METADATA_TYPES = {
    "argparse": ("Namespace",),
    "builtins": ("bool", "dict", "float", "int", "list", "object", "str"),
    "collections": ("defaultdict",),
    "datetime": ("date", "datetime", "timedelta"),
    "numpy": ("dtype", "ndarray"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy.core.multiarray": ("_reconstruct", "scalar"),
    "omegaconf": ("dictconfig.DictConfig", "listconfig.ListConfig", "nodes.AnyNode"),
    "omegaconf.base": ("ContainerMetadata", "Metadata"),
    "pathlib": ("PosixPath", "WindowsPath", "_local.PosixPath", "_local.WindowsPath"),
    "types": ("SimpleNamespace",),
    "typing": ("Any",),
}


class Placeholder:
    """Unpickled instead of each of the `METADATA_TYPES`, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def load_tensors(path: Path, value_count: int, matches_model: Callable[[StoredTensors], bool]) -> StoredTensors:
    """Load the weights in `path`.

    Args:
        path: The file to read.
        value_count: The number of scalars in the model, which bounds the size of the file.
        matches_model: Selects among several collections of tensors in a checkpoint.
    """
    limit, hint = EXTRA_BYTES + BYTES_PER_VALUE * value_count, "Check the model, or save its state_dict() alone."
    try:
        check_size(f"Unpacked, {path}", _get_unpacked_size(path), limit, hint)
        content = _load_content(path)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} is truncated or damaged, or holds objects other than tensors{f' ({match[1]})' if match else ''}, "
            "which could run code when loaded. Save the state_dict() alone, or NumPy arrays as .npz."
        ) from error
    except Exception as error:  # each library has its own errors for a damaged file
        reason = str(error).partition(". ")[0].rstrip(".") or type(error).__name__
        raise UserError(
            f"{path} cannot be read: it may be truncated, or not a {path.suffix} file of plain arrays ({reason})."
        ) from error

    def is_match(candidate: Any) -> bool:
        try:
            return matches_model(_validate_tensors(candidate, path))
        except UserError:
            return False

    stored = _validate_tensors(_extract_weights(content, is_match, path), path)
    # A stored tensor can be a view that expands one value to any size.
    tensors = stored.values() if isinstance(stored, dict) else stored
    check_size(f"Unpacked, {path}", sum(value.nbytes for value in tensors if value is not None), limit, hint)
    return stored


def _extract_weights(content: Any, matches_model: Callable[[Any], bool], path: Path) -> Any:
    """Return the one collection of tensors in `content` that holds the model's weights.

    Args:
        content: What the file holds. It is returned unchanged if it has no nested collection of tensors.
        matches_model: Whether a collection has the model's names and shapes.
        path: The file, for error messages.
    """
    if not isinstance(content, Mapping):
        return content
    conventional = [content[key] for key in CONVENTIONAL_KEYS if isinstance(content.get(key), Mapping)]
    if conventional and _is_tensor_collection(conventional[0]):
        return conventional[0]
    candidates = _find_tensor_collections(content)
    if len(candidates) < 2:
        return next(iter([*candidates.values(), *conventional]), content)
    matching_keys = [key for key, candidate in candidates.items() if matches_model(candidate)]
    if len(matching_keys) == 1:
        return candidates[matching_keys[0]]
    keys = ", ".join((matching_keys or list(candidates))[:MAX_KEYS_SHOWN])
    if matching_keys:
        raise UserError(f"{path} holds weights for the model under several keys: {keys}. Save only the client's.")
    raise UserError(f"{path} holds tensors under the keys {keys}, but none of them fits the model.")


def _find_tensor_collections(content: Mapping[Any, Any]) -> dict[str, Any]:
    """Return them by dotted key. Each object is visited once, since a pickle can refer to it many times."""
    collections, visited_ids, level = {}, {id(content)}, [("", content)]
    for _ in range(MAX_CHECKPOINT_DEPTH):
        parents, level = level, []
        for prefix, parent in parents:
            for key, value in parent.items():
                if id(value) in visited_ids or not isinstance(key, str | int):
                    continue
                visited_ids.add(id(value))
                if _is_tensor_collection(value):
                    collections[f"{prefix}{key}"] = value
                elif isinstance(value, Mapping) and "param_groups" not in value:  # not an optimizer's state
                    level.append((f"{prefix}{key}.", value))
    return collections


def _is_tensor_collection(value: object) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    entries = [entry for entry in (value.values() if isinstance(value, Mapping) else value) if entry is not None]
    return bool(entries) and all(isinstance(entry, Tensor) for entry in entries)


def _validate_tensors(content: Any, path: Path) -> StoredTensors:
    if not isinstance(content, Mapping | list | tuple):
        raise UserError(f"{path} holds one {_describe_type(content)}, not a dict or a list of tensors.")
    entries = dict(content.items() if isinstance(content, Mapping) else enumerate(content))
    for key, value in entries.items():
        if not isinstance(key, str | int) or len(str(key)) > MAX_NAME_LENGTH:
            raise UserError(f"{path} has an entry whose name is not a text of up to {MAX_NAME_LENGTH} characters.")
        if value is not None and not _is_dense_real_tensor(value):
            raise UserError(f"{path}: entry {key} ({_describe_type(value)}) is not a dense tensor of real numbers.")
    return {str(key): value for key, value in entries.items()} if isinstance(content, Mapping) else list(content)


def _describe_type(value: object) -> str:
    return "NumPy array or other object" if isinstance(value, Placeholder) else type(value).__name__


def _get_unpacked_size(path: Path) -> int:
    if path.suffix == ".safetensors" or not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _load_content(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix != ".npz":
        names = (f"{module}.{name}" for module, names in METADATA_TYPES.items() for name in names)
        with torch.serialization.safe_globals([(Placeholder, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    with np.load(path, allow_pickle=False) as archive:
        tensors = {name: torch.from_numpy(array) for name, array in archive.items()}
    if all(re.fullmatch(r"arr_\d+", name) for name in tensors):
        return [tensors[name] for name in sorted(tensors, key=lambda name: int(name.removeprefix("arr_")))]
    return tensors


def _is_dense_real_tensor(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_complex())
