"""What the baselines share: they reconstruct classes, not one client's data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.controls import sample_surrogate_images
from fedbench.attacks.findings import Failure, Findings, Reconstruction
from fedbench.attacks.label_inference import apportion_labels, estimate_class_shares
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.attacks.scope import DefenseDescription, Scope, declare_baseline
from fedbench.attacks.shadow import FULL_PARTICIPATION, build_shadow_scenario, partition_into_shards
from fedbench.federation.messages import Observation
from fedbench.federation.scenario import Scenario

LABEL_INFERENCE_ROUNDS = 3
MAX_OTHER_SHADOW_CLIENTS = 5


class ClassAttack(Attack, ABC):
    """Generates `sample_count` images of the victim's classes.

    Both papers assume that the classes are known. Here they are inferred as in mGAN-AI, and nothing else is read from
    the victim's updates.
    """

    def __init__(self, knowledge: Knowledge, sample_count: int) -> None:
        super().__init__(knowledge)
        knowledge.require_senders()
        self.sample_count = sample_count
        self.class_shares = torch.zeros(knowledge.classes, device=knowledge.fabric.device)
        self.observed_count = 0
        self.victim_size = 0

    @abstractmethod
    def generate_images(self, model: nn.Module, labels: Tensor) -> Tensor:
        """Return an image for each of the `labels`, given the final `model`."""

    @abstractmethod
    def generate_control(self, shadow: Scenario, labels: Tensor) -> Tensor:
        """Train and attack `shadow`, in which public images replace the victim's, for the same `labels`."""

    def declare_scope(self, defenses: Sequence[DefenseDescription]) -> Scope:
        return declare_baseline("mgan_ai")

    def watches(self, round: int) -> bool:
        return self.observed_count < LABEL_INFERENCE_ROUNDS

    def observe(self, observation: Observation) -> None:
        for update in observation.updates:
            if self.knowledge.may_be_victims(update, observation):
                observed = ObservedUpdate(observation.weights, update)
                self.class_shares = self.class_shares + estimate_class_shares(observed, self.knowledge)
                self.observed_count += 1
                self.victim_size = observed.samples_per_client

    def conclude(self, model: nn.Module) -> Findings:
        knowledge, public = self.knowledge, self.knowledge.public
        if not self.class_shares.any():
            return Failure("the victim's classes could not be inferred")
        victim_labels = apportion_labels(self.class_shares, self.victim_size)
        with knowledge.streams.torch("conclusion"):
            labels = apportion_labels(self.class_shares, self.sample_count)[torch.randperm(self.sample_count)]
            other_count = max(min(knowledge.recipe.clients - 1, MAX_OTHER_SHADOW_CLIENTS), 1)
            others = partition_into_shards(public, public.labels, other_count)
            clients = [sample_surrogate_images(victim_labels, public), *others]
            shadow = build_shadow_scenario(knowledge, clients, training_overrides=FULL_PARTICIPATION)
            samples = self.generate_images(model, labels)
            return Reconstruction(samples, self.generate_control(shadow, labels), victim_labels)

    def state_dict(self) -> dict[str, Any]:
        return {"shares": self.class_shares, "seen": self.observed_count, "victim_size": self.victim_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.class_shares, self.observed_count, self.victim_size = state["shares"], state["seen"], state["victim_size"]
