"""The global model and its optimizer."""

from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from lightning import LightningModule
from torch import Tensor, nn

from fedbench.federation.messages import (
    Update,
    Weights,
    clone_weights,
    get_persistent_buffers,
    get_trainable_parameters,
)


class Server(LightningModule):
    """Holds the global `model`, and the optimizer that `build_optimizer` makes for its trainable parameters."""

    def __init__(self, model: nn.Module, build_optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]) -> None:
        super().__init__()
        self.model, self.build_optimizer = model, build_optimizer

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.build_optimizer(get_trainable_parameters(self.model).values())

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer, built on first use, when the model is on its device."""
        return self.configure_optimizers()

    def get_weights(self) -> Weights:
        """Return a copy of the trainable parameters and the persistent buffers."""
        return clone_weights(get_trainable_parameters(self.model) | get_persistent_buffers(self.model))

    @torch.no_grad()
    def apply_update(self, update: Update, lr: float) -> None:
        """Step at the rate `lr` with `-update.delta` as the gradient, and copy the model's buffers from `update`."""
        for name, parameter in get_trainable_parameters(self.model).items():
            parameter.grad = -update.delta[name]
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        for name, buffer in get_persistent_buffers(self.model).items():
            buffer.copy_(update.buffers[name] if buffer.is_floating_point() else update.buffers[name].round())
