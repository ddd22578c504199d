"""Writing a capture from a user's own PyTorch or Flower client."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import Tensor, nn

from fedbench._internal.files import replace_atomically
from fedbench.captures.description import DESCRIPTION_NAME, ROLES, Description, list_tensor_files, parse_description
from fedbench.errors import UserError


@runtime_checkable
class SerializedArray(Protocol):
    """An entry of Flower's `ArrayRecord`."""

    def numpy(self) -> np.ndarray: ...


Array = Tensor | np.ndarray | SerializedArray | None
TensorSource = nn.Module | Mapping[str, Array] | Iterable[Array]
Tensors = dict[str, Tensor] | list[Tensor | None]

INPUT_KEYS = ("shape", "mean", "std")


@contextmanager
def capture(folder: Path | str, model: nn.Module, *, overwrite: bool = False, **description: Any) -> Iterator[None]:
    """Return a context manager that writes a capture of the training of `model` inside its block.

    Args:
        folder: The directory to write to.
        model: The model that the block trains.
        overwrite: Whether to replace an existing capture.
        **description: The keywords of `write_capture` from `shape` to `momentum`.
    """
    # Invalid arguments raise before the training, not after it.
    _build_description(description, has_gradient=False)
    _check_overwrite(Path(folder).expanduser(), overwrite)
    before = _copy_tensors(model)
    yield
    write_capture(folder, before, after=model, overwrite=overwrite, **description)


def write_capture(
    folder: Path | str,
    before: TensorSource,
    *,
    after: TensorSource | None = None,
    gradient: TensorSource | None = None,
    shape: Sequence[int],
    mean: Sequence[float] | float = 0.0,
    std: Sequence[float] | float = 1.0,
    samples: int,
    mode: Literal["train", "eval"],
    batch_size: int | None = None,
    epochs: int = 1,
    lr: float | None = None,
    momentum: float = 0.0,
    overwrite: bool = False,
) -> None:
    """Write one client update as a capture.

    `before`, `after` and `gradient` may each be a model, a dict by name, a list in order or Flower's `ArrayRecord`.

    Args:
        folder: The directory to write to.
        before: The weights that the client received.
        after: The weights after local training. Give either this or `gradient`.
        gradient: The gradient of the mean loss at `before`. For a model, its `.grad` tensors are used.
        shape: The channels, height and width of one input image.
        mean: The mean that is subtracted from an image in [0, 1], as one value or one per channel.
        std: The standard deviation that it is then divided by.
        samples: The number of training samples.
        mode: The model's mode during training.
        batch_size: The batch size. None is the full batch.
        epochs: The number of passes over the samples.
        lr: The learning rate of SGD. It is required with `after`.
        momentum: The momentum factor of SGD.
        overwrite: Whether to replace an existing capture.

    Raises:
        UserError: An argument is invalid, the weights did not change, or a capture exists and `overwrite` is false.
    """
    if (after is None) == (gradient is None):
        raise UserError("A capture needs either after= or gradient=, and not both.")
    directory = Path(folder).expanduser()
    local = {"samples": samples, "batch_size": batch_size, "epochs": epochs, "lr": lr, "momentum": momentum}
    description = _build_description(local | {"mode": mode, "shape": shape, "mean": mean, "std": std}, after is None)
    _check_overwrite(directory, overwrite)

    contents = {"before": _copy_tensors(before)}
    if after is not None:
        contents["after"] = _copy_tensors(after)
        _check_weights_changed(contents["before"], contents["after"])
    if gradient is not None:
        if isinstance(gradient, nn.Module):
            gradient = {name: value.grad for name, value in gradient.named_parameters()}
        contents["gradient"] = _copy_tensors(gradient)
        if not _list_tensors(contents["gradient"]):
            raise UserError("There are no gradients to capture. Write them after backward() and before zero_grad().")
    _write_files(directory, description, contents)


def _build_description(keywords: dict[str, Any], has_gradient: bool) -> Description:
    values = {key: np.asarray(value).tolist() for key, value in keywords.items()}  # from tuples, arrays and tensors
    image = {key: values.pop(key) for key in INPUT_KEYS if key in values}
    return parse_description({"input": image, "local": values}, "The capture", has_gradient=has_gradient)


def _check_overwrite(directory: Path, overwrite: bool) -> None:
    if not overwrite and (existing := list_tensor_files(directory, *ROLES)):
        raise UserError(f"{existing[0]} already exists. Choose another directory, or pass overwrite=True.")


def _copy_tensors(source: TensorSource) -> Tensors:
    if isinstance(source, nn.Module):
        source = source.state_dict()
    if isinstance(source, Mapping):
        return {name: _copy_tensor(value) for name, value in source.items() if value is not None}
    return [None if value is None else _copy_tensor(value) for value in source]


def _copy_tensor(value: Tensor | np.ndarray | SerializedArray) -> Tensor:
    if not isinstance(value, Tensor) and isinstance(value, SerializedArray):
        value = value.numpy()
    tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    return tensor.to_dense().cpu().clone(memory_format=torch.contiguous_format)


def _list_tensors(content: Tensors) -> list[Tensor]:
    return [value for value in (content.values() if isinstance(content, dict) else content) if value is not None]


def _check_weights_changed(before: Tensors, after: Tensors) -> None:
    old, new = _list_tensors(before), _list_tensors(after)
    if isinstance(before, dict) and isinstance(after, dict) and after.keys() <= before.keys():
        old = [before[name] for name in after]
    if len(old) == len(new) and all(map(torch.equal, old, new, strict=False)):
        raise UserError(
            "The weights before and after are equal. Either no training step ran, or `before` changed with the "
            "model: state_dict() and .numpy() share memory with the live weights. Pass a copy.deepcopy() taken "
            "before training, or train inside `with fedbench.captures.capture(...)`."
        )


def _write_files(directory: Path, description: Description, contents: dict[str, Tensors]) -> None:
    """Delete the old description first and publish the new one last, so an interruption never mixes two captures."""
    with ExitStack() as files:
        OmegaConf.save(description.model_dump(), files.enter_context(replace_atomically(directory / DESCRIPTION_NAME)))
        for role, content in contents.items():
            if isinstance(content, dict):
                save_file(content, files.enter_context(replace_atomically(directory / f"{role}.safetensors")))
            else:
                torch.save(content, files.enter_context(replace_atomically(directory / f"{role}.pt")))
        for stale in (directory / DESCRIPTION_NAME, *list_tensor_files(directory, *ROLES)):
            stale.unlink(missing_ok=True)
