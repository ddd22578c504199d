"""Reading a capture as the training config, weights and update that a federation's server would have."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fedbench.captures.description import find_tensor_files, read_description
from fedbench.captures.naming import (
    NORMALIZATION_LAYERS,
    format_names,
    get_named_tensors,
    has_shape,
    is_batch_counter,
    name_tensors,
)
from fedbench.captures.tensor_files import StoredTensors, load_tensors
from fedbench.errors import UserError
from fedbench.federation.messages import Update, Weights, get_persistent_buffers
from fedbench.federation.settings import TrainingConfig

log = logging.getLogger(__name__)


def read_capture(
    directory: Path, network: nn.Module, unsent_layers: UnsentLayers | None = None
) -> tuple[TrainingConfig, Weights, Update]:
    """Return the client's training config, the weights that it received, and its update, on the CPU.

    Args:
        directory: The capture directory.
        network: Defines the names and shapes of the tensors. It is not modified.
        unsent_layers: Decides whether the network's values may replace those that `before.*` omits. None forbids it.
    """
    description, state = read_description(directory), get_named_tensors(network)
    before_path, result_path = find_tensor_files(directory)
    parameter_names = list(dict(network.named_parameters()))
    before = _read_tensors(before_path, network)
    if missing_names := [name for name in state if name not in before and not is_batch_counter(name)]:
        (unsent_layers or UnsentLayers(network)).assume_values(missing_names, before_path)

    result, buffers = _read_tensors(result_path, network), {}
    if result_path.stem == "gradient":
        delta = {name: -result[name].double() for name in parameter_names if name in result}
    else:
        delta = _compute_delta(before, result, [name for name in parameter_names if name in before and name in result])
        buffer_names = [name for name in get_persistent_buffers(network) if name in result]
        buffers = {name: _cast_like(result[name], state[name]) for name in buffer_names}
    if not delta:
        raise UserError(f"{result_path} holds nothing for any of the model's parameters.")
    if frozen_names := [name for name in parameter_names if name not in delta]:
        log.info("Treated as frozen, since the capture has no update for them: %s", format_names(frozen_names))

    weights = {name: _cast_like(before.get(name, value), value) for name, value in state.items()}
    update = Update({name: value.float() for name, value in delta.items()}, buffers, description.local.samples, 0)
    return description.build_training_config(), weights, update


def _read_tensors(path: Path, network: nn.Module) -> Weights:
    state = get_named_tensors(network)

    def matches_model(candidate: StoredTensors) -> bool:
        return all(has_shape(value, state[name]) for name, value in name_tensors(candidate, network, path).items())

    stored = load_tensors(path, sum(value.numel() for value in state.values()), matches_model)
    tensors = name_tensors(stored, network, path)
    mismatches = [
        f"{name} is {list(value.shape)} where the model has {list(state[name].shape)}"
        for name, value in tensors.items()
        if not has_shape(value, state[name])
    ]
    if mismatches:
        raise UserError(f"{path} has tensors of the wrong shape: {format_names(mismatches)}.")
    if names := [name for name in tensors if state[name].is_floating_point() and not tensors[name].is_floating_point()]:
        raise UserError(f"{path} has integers in {format_names(names)}. Dequantize them to floating point.")
    if names := [name for name, value in tensors.items() if not value.float().isfinite().all()]:
        raise UserError(f"{path} has NaN or infinite values in {format_names(names)}. Did training diverge?")
    return {name: value.detach().reshape(state[name].shape) for name, value in tensors.items()}


def _compute_delta(before: Weights, after: Weights, names: list[str]) -> Weights:
    """Omit unchanged tensors, unless all are unchanged: an attack must not treat a frozen layer as a zero gradient."""
    delta = {
        name: after[name].double() - before[name].double()
        for name in names
        # A frozen layer may be returned in a lower precision.
        if not before[name].to(after[name].dtype).double().equal(after[name].double())
    }
    if names and not delta:
        log.warning("The weights before and after are equal. Was state_dict() kept without copying its tensors?")
        delta = {name: torch.zeros_like(before[name], dtype=torch.float64) for name in names}
    if any(weights[name].element_size() < 4 for weights in (before, after) for name in delta):
        log.warning("The captured weights are in half precision, which rounds away the update's small entries.")
    return delta


def _cast_like(value: Tensor, reference: Tensor) -> Tensor:
    if reference.is_floating_point():
        return value.detach().to("cpu", torch.float32, copy=True)
    return value.double().round().to("cpu", reference.dtype)  # averaging can make a counter fractional


class UnsentLayers:
    """Decides which of a network's values may replace those that a capture omits, such as a frozen backbone's.

    Attributes:
        assumed_names: The tensors accepted so far, which the result must disclose.
    """

    def __init__(self, network: nn.Module, rebuild_network: Callable[[], nn.Module] | None = None) -> None:
        """`rebuild_network` builds `network` again from another seed. Without it, no value is accepted."""
        self.network, self.rebuild_network = network, rebuild_network
        self.assumed_names: list[str] = []

    def assume_values(self, names: Sequence[str], path: Path) -> None:
        """Accept the network's values for `names`, which `path` lacks, unless they are only initial values."""
        state = get_named_tensors(self.network)
        rebuilt = get_named_tensors(self.rebuild_network()) if self.rebuild_network else {}
        if unknown_names := [name for name in names if not self._is_known(name, state[name], rebuilt.get(name))]:
            raise UserError(
                f"{path} does not fit the model. Missing keys: {format_names(unknown_names)}. The client's gradient "
                "depends on their values even if it does not send them. "
                "Add them to that file, or load them in model.factory."
            )
        self.assumed_names += names

    def _is_known(self, name: str, value: Tensor, rebuilt_value: Tensor | None) -> bool:
        if rebuilt_value is None or rebuilt_value is value or not value.equal(rebuilt_value):
            return False
        layer = self.network.get_submodule(name.rpartition(".")[0])
        # A constant parameter, such as a bias of zeros, was initialized and not loaded.
        is_initial = isinstance(value, nn.Parameter) and bool((value == value.flatten()[:1]).all())
        return isinstance(layer, NORMALIZATION_LAYERS) or not is_initial
