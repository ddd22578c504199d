"""One client's round of training by autograd."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning import Fabric, LightningModule
from torch import Tensor, nn

from fedbench._internal.random_streams import Streams
from fedbench.errors import UserError
from fedbench.federation.local_training import LocalTraining
from fedbench.federation.messages import (
    Update,
    Weights,
    clone_weights,
    copy_weights,
    get_persistent_buffers,
    get_trainable_parameters,
)
from fedbench.federation.precision import FULL_PRECISION, PrecisionConfig
from fedbench.tasks.base import Task


@dataclass(frozen=True)
class ClientTask:
    """All the inputs of one client's round.

    Attributes:
        round: The 0-based round.
        client: The client's index.
        data: The examples to train on.
        weights: The broadcast that the client received. Clients share it, so it must not be modified.
        streams: The federation's random streams.
        state: What the algorithm keeps on this client between rounds. `train_client` modifies it in place.
    """

    round: int
    client: int
    data: Any
    weights: Weights
    streams: Streams
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def stream_name(self) -> tuple[str, int, int]:
        """The name, in `streams`, of the stream for the batch order and dropout masks."""
        return "training", self.round, self.client


class ClientResult(NamedTuple):
    """The `update` of one client or the mean of several, and each contributor's mean training loss in `losses`."""

    update: Update
    losses: list[float]


class Client(LightningModule):
    """The working `model` and the objective that `task` and `local` define. One instance simulates every client."""

    def __init__(self, model: nn.Module, task: Task, local: LocalTraining) -> None:
        super().__init__()
        self.model, self.task, self.local = model, task, local
        self.loss: Callable[..., Tensor] = task.loss

    def training_step(self, batch: object, received: Weights) -> Tensor:
        """Return the loss on `batch`, including any proximal penalty on the distance from `received`."""
        try:
            loss = self.loss(self.model, batch)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                "BatchNorm in train mode got a batch with one value per channel, which has no variance. Set "
                "fl.mode=eval, or choose fl.batch_size and fl.samples_per_round so that no batch is a single example."
            ) from error
        if self.local.proximal:
            parameters = get_trainable_parameters(self.model)
            squared_distance = sum((value - received[name]).square().sum() for name, value in parameters.items())
            loss = loss + self.local.proximal / 2 * squared_distance
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.local.build_optimizer(get_trainable_parameters(self.model).values(), self.local.lr)


class LocalTrainer:
    """Trains `client` through `fabric`, with the given `precision`."""

    def __init__(self, client: Client, fabric: Fabric, precision: PrecisionConfig = FULL_PRECISION) -> None:
        client.loss = precision.wrap_loss(client.task.loss, fabric.device)
        self.client, self.fabric, self.precision = client, fabric, precision
        self.module = fabric.setup_module(client)
        self.optimizer = client.configure_optimizers()
        self.parameters = get_trainable_parameters(client.model)
        self.buffers = get_persistent_buffers(client.model)

    def load_model(self, weights: Weights) -> nn.Module:
        """Return the working model, loaded with `weights` and set to the mode of local training."""
        copy_weights(self.parameters | self.buffers, weights)
        self.client.train(self.client.local.mode == "train")
        return self.client.model

    def train(
        self, task: ClientTask, lr: float, correct_gradients: Callable[[Weights], None] | None = None
    ) -> ClientResult:
        """Run local training, drawing from torch's global generator.

        Args:
            task: The client's data and received weights.
            lr: This round's learning rate.
            correct_gradients: Called with the trainable parameters before each step, after clipping. It may modify
                their `grad`, as SCAFFOLD's control variates do.
        """
        local, data, received = self.client.local, task.data, task.weights
        self.load_model(received)
        if not local.keeps_optimizer_state:
            self.optimizer.state.clear()
        self.optimizer.param_groups[0]["lr"] = lr
        losses = []
        for batch in local.iter_batches(local.iter_orders(len(data)), partial(self.client.task.batches, data)):
            self.optimizer.zero_grad()
            loss = self.module.training_step(batch, received)
            self.fabric.backward(loss)
            if local.max_grad_norm:
                nn.utils.clip_grad_norm_(self.parameters.values(), local.max_grad_norm, foreach=True)
            if correct_gradients:
                correct_gradients(self.parameters)
            self.optimizer.step()
            losses.append(loss.detach())
        delta = {name: value.detach() - received[name] for name, value in self.parameters.items()}
        update = Update(delta, clone_weights(self.buffers), len(data), task.client)
        return ClientResult(update, [torch.stack(losses).mean().item()])
