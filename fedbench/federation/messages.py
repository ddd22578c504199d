"""The messages between the clients and the server, and operations on weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Update:
    """The result of one client's round of training, or the aggregate of several.

    Attributes:
        delta: The change of each trainable parameter.
        buffers: The new value of each buffer. They are averaged, never stepped by an optimizer.
        samples: The number of examples trained on.
        sender: The client's index. None if the update is anonymous or an aggregate.
        contributors: The number of clients in it.
    """

    delta: Weights
    buffers: Weights
    samples: int
    sender: int | None = None
    contributors: int = 1

    def tensors(self) -> Weights:
        """Return `delta` and `buffers` in one dictionary."""
        return self.delta | self.buffers


@dataclass(frozen=True)
class Observation:
    """What the server sees of one exchange.

    Attributes:
        round: The 0-based round.
        weights: The broadcast.
        updates: The clients' updates, or only their aggregate if the aggregator hides them.
        answered: The clients that responded, even if their updates are hidden. None if they are anonymous.
        first_index: The number of updates observed earlier in this round, on other routes. The update ID of
            `updates[i]`, by which ground truth is keyed, is `(round, first_index + i)`.
    """

    round: int
    weights: Weights
    updates: list[Update]
    answered: frozenset[int] | None = None
    first_index: int = 0


def get_trainable_parameters(model: nn.Module) -> Weights:
    """Return the parameters of `model` that require a gradient, by name."""
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def get_persistent_buffers(model: nn.Module) -> Weights:
    """Return the buffers of `model` that are in its state dict, by name."""
    persistent_names = model.state_dict().keys()
    return {name: value for name, value in model.named_buffers() if name in persistent_names}


def clone_weights(weights: Weights) -> Weights:
    """Return a detached copy of `weights`."""
    return {name: value.detach().clone() for name, value in weights.items()}


@torch.no_grad()
def copy_weights(target: Weights, source: Weights) -> None:
    """Overwrite each tensor of `target` with the one of the same name in `source`."""
    for name, value in target.items():
        value.copy_(source[name])


def load_updated_weights(model: nn.Module, weights: Weights, update: Update, fraction: float = 1.0) -> nn.Module:
    """Load `weights + fraction * update.delta` into `model`, and return it."""
    stepped = {name: weights[name].add(delta, alpha=fraction) for name, delta in update.delta.items()}
    copy_weights(dict(model.named_parameters()) | get_persistent_buffers(model), model.state_dict() | weights | stepped)
    return model
