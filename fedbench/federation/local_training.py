"""The batch schedule and the step rule of local training, for every executor and for the attacks that replay it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor

# The options under which a step is `weight -= lr * gradient`, and those that `compute_sgd_step` implements.
BASIC_OPTIONS = frozenset({"lr", "epochs", "batch_size", "shuffle", "mode"})
REPLAYABLE_OPTIONS = BASIC_OPTIONS | {"momentum", "proximal"}


def _split_indices(order: Tensor, batch_size: int) -> Iterable[Tensor]:
    return order.split(batch_size, -1)


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """How a client trains in one round. The default of each option turns it off.

    Attributes:
        lr: The learning rate, before any schedule.
        epochs: The number of passes over the client's examples.
        batch_size: The number of examples per step. None means all of them.
        shuffle: Whether each epoch draws a new order.
        mode: The mode of the model's BatchNorm and dropout layers.
        optimizer: The torch optimizer.
        momentum: The momentum of SGD.
        weight_decay: The optimizer's weight decay.
        max_grad_norm: The norm to which each step's gradient is clipped.
        proximal: Mu in the penalty `mu / 2 * |weights - received weights|^2`.
        keeps_optimizer_state: Whether the optimizer's state carries over between rounds. It requires a single client.
    """

    lr: float
    epochs: int = 1
    batch_size: int | None = None
    shuffle: bool = True
    mode: Literal["train", "eval"] = "train"
    optimizer: Literal["sgd", "adamw"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    proximal: float = 0.0
    keeps_optimizer_state: bool = False

    def uses_only(self, options: Collection[str]) -> bool:
        """Return whether every field outside the allow-list `options` has its default. False for a subclass."""
        return type(self) is LocalTraining and all(
            field.name in options or getattr(self, field.name) == field.default for field in fields(self)
        )

    def get_batch_size(self, sample_count: int) -> int:
        """Return the size of a full batch for a client with `sample_count` examples."""
        return min(self.batch_size or sample_count, sample_count)

    def get_batch_sizes(self, sample_count: int) -> set[int]:
        """Return the sizes of the full batches and of any smaller last one, for `sample_count` examples."""
        batch_size = self.get_batch_size(sample_count)
        return {batch_size, sample_count % batch_size} - {0}

    def count_steps(self, sample_count: int) -> int:
        """Return the number of steps in a round for a client with `sample_count` examples."""
        return self.epochs * math.ceil(sample_count / self.get_batch_size(sample_count))

    def get_effective_step_size(self, sample_count: int) -> float:
        """Return how far a round of SGD on `sample_count` examples moves along a constant unit gradient."""
        velocities = (1 - self.momentum ** (step + 1) for step in range(self.count_steps(sample_count)))
        return self.lr * sum(velocities) / (1 - self.momentum)

    def iter_orders(self, sample_count: int, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        """Yield each epoch's order of `sample_count` indices, drawn from `generator` or else the global generator."""
        for _ in range(self.epochs):
            yield torch.randperm(sample_count, generator=generator) if self.shuffle else torch.arange(sample_count)

    def iter_batches(
        self, orders: Iterable[Tensor], split: Callable[[Tensor, int], Iterable[Any]] = _split_indices
    ) -> Iterator[Any]:
        """Yield the batch of every step.

        Args:
            orders: Each epoch's example indices, along the last dimension.
            split: Makes an epoch's batches from its order and the batch size. By default they are index tensors.
        """
        for order in orders:
            yield from split(order, self.get_batch_size(order.shape[-1]))

    def build_optimizer(self, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
        """Return the optimizer that applies the step rule to `parameters` in place, at the scheduled rate `lr`."""
        if self.optimizer == "adamw":
            return torch.optim.AdamW(parameters, lr, weight_decay=self.weight_decay, fused=True)
        return torch.optim.SGD(parameters, lr, self.momentum, weight_decay=self.weight_decay, fused=True)

    def compute_sgd_step(self, gradient: Tensor, descent: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the step rule out of place, so that it is differentiable. It covers `REPLAYABLE_OPTIONS`.

        Args:
            gradient: The gradient of the task's loss at one parameter.
            descent: The received value of the parameter minus its current value.
            velocity: Its momentum buffer.

        Returns:
            The new `descent` and `velocity`.
        """
        if self.proximal:
            gradient = gradient - self.proximal * descent
        velocity = gradient + self.momentum * velocity if self.momentum else gradient
        return descent + self.lr * velocity, velocity
