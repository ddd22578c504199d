"""A stateful algorithm that uses only the public interface."""

from dataclasses import replace

import torch
from torch import nn

from fedbench.federation.algorithms.base import AlgorithmWrapper
from fedbench.federation.client import ClientResult
from fedbench.federation.messages import get_trainable_parameters
from fedbench.federation.rounds import Federation
from tests.helpers import build_toy_federation


class Scaffold(AlgorithmWrapper):
    """SCAFFOLD's control variates, for full participation and clients of equal size."""

    def __init__(self, base):
        super().__init__(base)
        self.control = {}

    def build_broadcast(self, server):
        parameters = get_trainable_parameters(server.model)
        zeros = {f"control/{name}": torch.zeros_like(value) for name, value in parameters.items()}
        return super().build_broadcast(server) | zeros | self.control

    def train_client(self, trainer, task):
        lr = self.get_client_lr(task.round)
        corrections = {name: task.weights[f"control/{name}"] - task.state.get(name, 0) for name in trainer.parameters}

        def correct_gradients(parameters):
            for name, parameter in parameters.items():
                parameter.grad += corrections[name]

        update, losses = trainer.train(task, lr, correct_gradients)
        for name, delta in update.delta.items():
            task.state[name] = -delta / (lr * self.local.count_steps(len(task.data))) - corrections[name]
        controls = {f"control/{name}": value for name, value in task.state.items()}
        return ClientResult(replace(update, buffers=update.buffers | controls, sender=None), losses)

    def apply_aggregate(self, server, round, aggregate):
        super().apply_aggregate(server, round, aggregate)
        self.control = {name: value for name, value in aggregate.buffers.items() if name.startswith("control/")}

    def state_dict(self):
        return self.control

    def load_state_dict(self, state):
        self.control = state


def build_linear_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))


def build_federation(wrap_algorithm, sizes=(6, 6, 6), **options):
    """Return a federation of a fusable model, whose algorithm is `wrap_algorithm` of the configured one."""
    base = build_toy_federation(sizes, model=build_linear_model, **{"rounds": 3, "local_epochs": 2} | options)
    return Federation(replace(base.scenario, algorithm=wrap_algorithm(base.algorithm)), base.fabric)
