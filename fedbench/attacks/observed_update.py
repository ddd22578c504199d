"""An observed update together with the model it started from."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fedbench.attacks.base import Knowledge
from fedbench.federation.messages import Update, Weights, load_updated_weights


@dataclass(frozen=True)
class ObservedUpdate:
    """An `update` as the server received it, and the global `weights` that its sender started from."""

    weights: Weights
    update: Update

    @property
    def samples_per_client(self) -> int:
        """The number of training examples of each client that contributed to the update."""
        return self.update.samples // self.update.contributors

    def build_model(self, knowledge: Knowledge, fraction: float) -> nn.Module:
        """Return a new model from `knowledge`, with the global weights plus `fraction` of the update."""
        return load_updated_weights(knowledge.new_model(), self.weights, self.update, fraction)

    def build_midpoint_model(self, knowledge: Knowledge) -> nn.Module:
        """Return a new model at the mean of the points at which the local training in `knowledge` took gradients."""
        step_count = knowledge.recipe.count_steps(self.samples_per_client)
        return self.build_model(knowledge, (step_count - 1) / (2 * step_count))

    def get_step_size(self, knowledge: Knowledge) -> float:
        """Return the effective step size of all the local training in `knowledge`."""
        return knowledge.recipe.get_effective_step_size(self.samples_per_client)

    def compute_gradient(self, knowledge: Knowledge) -> Weights:
        """Return the mean gradient with which the local training in `knowledge` would have produced the update."""
        step_size = self.get_step_size(knowledge)
        return {name: delta / -step_size for name, delta in self.update.delta.items()}

    def pack(self) -> dict[str, Any]:
        """Return the fields as plain values for a checkpoint."""
        return {"weights": self.weights, "update": vars(self.update)}

    @staticmethod
    def unpack(state: dict[str, Any]) -> ObservedUpdate:
        """Restore an instance from the `state` that `pack` returned."""
        return ObservedUpdate(state["weights"], Update(**state["update"]))
