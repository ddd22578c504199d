"""Mapping the tensors in a file to the names in a network's state dict."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedbench._internal.wording import abbreviate_list
from fedbench.captures.tensor_files import StoredTensors
from fedbench.errors import UserError
from fedbench.federation.messages import Weights, get_persistent_buffers, get_trainable_parameters

WRAPPER_NAMES = {"module", "_orig_mod"}  # what DistributedDataParallel and torch.compile add to a name
MAX_NAMES_SHOWN = 8
NORMALIZATION_LAYERS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def get_named_tensors(network: nn.Module) -> Weights:
    """Return the parameters and persistent buffers of `network`. Tied weights appear once."""
    return dict(network.named_parameters()) | get_persistent_buffers(network)


def is_batch_counter(name: str) -> bool:
    """Return whether `name` is BatchNorm's batch counter, which affects no gradient and which clients often omit."""
    return name.endswith("num_batches_tracked")


def format_names(names: Collection[str]) -> str:
    """Join the first few of `names` for a message, and count the rest."""
    return abbreviate_list(names, MAX_NAMES_SHOWN)


def name_tensors(stored: StoredTensors, network: nn.Module, path: Path) -> Weights:
    """Key the tensors `stored` in `path` like `get_named_tensors(network)`. Missing keys are allowed, but no others."""
    first_names = {id(value): name for name, value in get_named_tensors(network).items()}
    state = network.state_dict(keep_vars=True)
    aliases = {name: first_names[id(value)] for name, value in state.items() if id(value) in first_names}
    if isinstance(stored, dict) and stored.keys() == set(map(str, range(len(stored)))) != aliases.keys():
        stored = [stored[str(index)] for index in range(len(stored))]  # an ArrayRecord made from a list
    if isinstance(stored, list):
        stored = dict(zip(_infer_names(stored, network, list(aliases), path), stored, strict=True))

    renamed = _match_keys(stored, aliases)
    tensors: dict[str, Tensor] = {}
    for key, name in renamed.items():
        value = stored[key]
        if value is not None and tensors.setdefault(name, value) is not value and not _are_equal(tensors[name], value):
            raise UserError(f"{path} holds two different values for {name}, which is one tensor in the model.")
    if unexpected := [key for key in stored if key not in renamed]:
        missing = [name for name in first_names.values() if name not in tensors and not is_batch_counter(name)]
        details = f"Missing keys: {format_names(missing)}. " if missing else ""
        raise UserError(f"{path} does not fit the model. {details}Unexpected keys: {format_names(unexpected)}.")
    return tensors


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.double().allclose(second.double(), 0, 0, equal_nan=True)


def has_shape(value: Tensor | None, expected: Tensor) -> bool:
    """Return whether `value` is None (a missing gradient) or shaped like `expected`. A scalar may have any rank."""
    return value is None or value.shape == expected.shape or value.numel() == expected.numel() == 1


def _infer_names(values: list[Tensor | None], network: nn.Module, names: list[str], path: Path) -> list[str]:
    """Return the `names` of `values`: a conventional subset, or else the only subset with matching shapes."""
    state, parameters = network.state_dict(), list(dict(network.named_parameters()))
    layers = {name: network.get_submodule(name.rpartition(".")[0]) for name in names}
    orders = [names, parameters, list(get_trainable_parameters(network))]
    orders.append([name for name in names if not is_batch_counter(name)])
    for local_layers in (_BatchNorm, NORMALIZATION_LAYERS):  # FedBN keeps these on the client
        orders.append([name for name in names if not isinstance(layers[name], local_layers)])
    orders = [order for order in orders if len(order) == len(values)]
    for order in orders:
        if all(map(has_shape, values, (state[name] for name in order), strict=True)):
            return order
    matches = _match_layers(values, names, state) or _match_layers(values, parameters, state)
    if len(matches) == 1:
        return matches[0]
    if orders and not matches:
        return orders[0]  # the caller names the tensors of the wrong shape
    raise UserError(
        f"{path} lists {len(values)} arrays, but the model's state dict has {len(names)} entries, of which "
        f"{len(parameters)} are parameters, and the shapes do not identify which are listed. "
        "Check the model, or save the arrays by name."
    )


def _match_layers(values: Sequence[Tensor | None], names: list[str], state: Weights) -> list[list[str]]:
    """Return up to two selections of whole layers from `names` that have the shapes of `values`."""
    matches_by_length: dict[int, list[list[str]]] = {0: [[]]}
    for _, group in groupby(names, lambda name: name.rpartition(".")[0]):
        layer = list(group)
        for start, matches in list(matches_by_length.items()):
            end = start + len(layer)
            expected = (state[name] for name in layer)
            if end <= len(values) and all(map(has_shape, values[start:end], expected, strict=True)):
                extended = [match + layer for match in matches]
                matches_by_length[end] = (matches_by_length.get(end, []) + extended)[:2]
    return matches_by_length.get(len(values), [])


def _match_keys(keys: Collection[str], aliases: dict[str, str]) -> dict[str, str]:
    """Return the network's name for each of `keys` that has one."""
    if all(key in aliases for key in keys):
        return {key: aliases[key] for key in keys}
    names = {_split_name(alias): name for alias, name in aliases.items()}
    # A LightningModule or another wrapper holds the network under an attribute of any name.
    by_prefix: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for key in keys:
        path = _split_name(key)
        for depth in range(len(path)):
            if path[depth:] in names:
                by_prefix[path[:depth]][key] = names[path[depth:]]
    return max((by_prefix[prefix] for prefix in sorted(by_prefix)), key=len, default={})


def _split_name(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in WRAPPER_NAMES)
