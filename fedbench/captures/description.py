"""The files of a capture directory, and the schema of `capture.yaml`. This module does not import torch."""

import io
from pathlib import Path
from typing import Annotated, Literal, Self

import yaml  # type: ignore[import-untyped]
from omegaconf import OmegaConf
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from fedbench._internal.files import check_size
from fedbench.errors import UserError
from fedbench.federation.settings import TrainingConfig
from fedbench.settings import BelowOne, Settings, format_validation_error

DESCRIPTION_NAME = "capture.yaml"
ROLES = ("before", "after", "gradient")
SUFFIXES = (".safetensors", ".npz", ".pt", ".pth", ".ckpt")
MAX_BYTES, MAX_VALUES = 2**14, 200

ScalarToList = BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value)


class InputDescription(Settings):
    """The network's input is `(image - mean) / std`, for an image in [0, 1] of the given `shape`."""

    shape: list[PositiveInt]
    mean: Annotated[list[float], ScalarToList] = Field(default_factory=lambda: [0.0])
    std: Annotated[list[PositiveFloat], ScalarToList] = Field(default_factory=lambda: [1.0])

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if len(self.shape) != 3 or self.shape[0] not in (1, 3):
            raise ValueError(f"shape {self.shape} should be [channels, height, width], with 1 or 3 channels")
        if not {len(self.mean), len(self.std)} <= {1, self.shape[0]}:
            raise ValueError(f"mean and std need one entry, or one for each channel of shape {self.shape}")
        if max(self.mean) > 1:
            raise ValueError("mean and std are for pixels in [0, 1], so divide both by 255")
        return self


class LocalTraining(Settings):
    """The client's local training with SGD.

    Attributes:
        samples: The number of training samples.
        batch_size: The batch size. None is the full batch.
        epochs: The number of passes over the samples.
        lr: The learning rate. A capture of a gradient needs none.
        momentum: The momentum factor.
        mode: The model's mode, which determines the behavior of BatchNorm and dropout.
    """

    samples: PositiveInt
    batch_size: PositiveInt | None = None
    epochs: PositiveInt = 1
    lr: PositiveFloat | None = None
    momentum: BelowOne = 0.0
    mode: Literal["train", "eval"]


class Description(Settings):
    """The content of `capture.yaml`: the `format` version, the model's `input` and the `local` training."""

    format: Literal[1] = 1
    input: InputDescription
    local: LocalTraining

    def build_training_config(self) -> TrainingConfig:
        """Return the config of a one-client, one-round federation that performs the `local` training."""
        local = self.local
        if local.lr is None:
            raise UserError(f"With after.*, {DESCRIPTION_NAME} needs local.lr: the client's learning rate.")
        return TrainingConfig(
            clients=1,
            rounds=1,
            shuffle=False,
            lr=local.lr,
            local_epochs=local.epochs,
            batch_size=local.batch_size,
            momentum=local.momentum,
            mode=local.mode,
        )


def list_tensor_files(directory: Path, *roles: str) -> list[Path]:
    """Return the tensor files in `directory` whose stem is one of `roles`."""
    return [path for role in roles for suffix in SUFFIXES if (path := directory / f"{role}{suffix}").exists()]


def find_tensor_files(directory: Path) -> tuple[Path, Path]:
    """Return the `before.*` file, and the `after.*` or `gradient.*` file, of the capture in `directory`."""
    paths = []
    for roles in (["before"], ["after", "gradient"]):
        if not (matches := list_tensor_files(directory, *roles)):
            expected = " or ".join(f"{role}.*" for role in roles)
            raise UserError(f"{directory} has no {expected} file. Its name must end in one of {', '.join(SUFFIXES)}.")
        if len(matches) > 1:
            raise UserError(f"{directory} holds {' and '.join(path.name for path in matches)}. Keep one of them.")
        paths += matches
    return paths[0], paths[1]


def read_description(directory: Path) -> Description:
    """Read the description in `directory`. For a gradient, `local` becomes one full-batch step at learning rate 1."""
    if not directory.is_dir():
        raise UserError(f"The capture {directory} is not a directory.")
    if not (path := directory / DESCRIPTION_NAME).is_file():
        raise UserError(
            f"{directory} has no {DESCRIPTION_NAME}, which describes the model's input and the local training."
        )
    has_gradient = find_tensor_files(directory)[1].stem == "gradient"
    description = parse_description(_read_yaml(path), str(path), has_gradient=has_gradient)
    if not has_gradient:
        return description
    step = LocalTraining(samples=description.local.samples, lr=1.0, mode=description.local.mode)
    return description.model_copy(update={"local": step})


def _read_yaml(path: Path) -> object:
    check_size(path, path.stat().st_size, MAX_BYTES, "It should describe only the input and the local training.")
    try:
        content = path.read_bytes()
        root = yaml.compose(content, yaml.SafeLoader)
        _check_node_count(root)
        if isinstance(root, yaml.ScalarNode):  # OmegaConf would parse its text as YAML again, unchecked
            return root.value
        return OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)), resolve=False)  # resolvers would run code
    except Exception as error:  # the parser's errors share no base class
        raise UserError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from error


def _check_node_count(root: yaml.Node | None) -> None:
    """Count nodes with aliases expanded, since a few lines of aliases can expand to billions of values."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            nodes += [part for pair in node.value for part in pair]
        if len(nodes) > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES} keys and values.")


def parse_description(values: object, source: str, *, has_gradient: bool) -> Description:
    """Validate `values`, naming `source` in errors. `local.lr` is required unless `has_gradient`."""
    try:
        description = Description.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{source}: {'; '.join(map(format_validation_error, error.errors()))}.") from error
    if description.local.lr is None and not has_gradient:
        raise UserError(f"{source}: local.lr needs a value, since the weights after training depend on it.")
    return description
