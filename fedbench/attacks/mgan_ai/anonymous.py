"""The anonymous attack: link updates that have no sender into chains, then attack one chain."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from fedbench._internal.cache import compute_fingerprint
from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.findings import Chains, Curves, Failure, Findings, Links
from fedbench.attacks.mgan_ai.config import LinkingConfig, ReconstructionConfig
from fedbench.attacks.mgan_ai.linking.linkers import (
    JointLinker,
    Linker,
    VotingLinker,
    describe_labels,
    describe_raw_update,
    describe_row_space,
)
from fedbench.attacks.mgan_ai.linking.siamese import SiameseDescriptor
from fedbench.attacks.mgan_ai.passive import declare_mgan_scope
from fedbench.attacks.mgan_ai.reconstructor import Reconstructor
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.attacks.scope import DefenseDescription, Scope, declare_baseline
from fedbench.errors import IncompatibleOptionsError
from fedbench.federation.messages import Observation
from fedbench.gradients.introspection import find_dominant_dense_layer

CONTROL_METHOD = "labels"


class AnonymousAttack(Attack):
    """Runs each of `linking.methods` and a control. A chain of the first method is reconstructed as `config` says."""

    def __init__(self, knowledge: Knowledge, config: ReconstructionConfig, linking: LinkingConfig) -> None:
        if not knowledge.recipe.anonymous:
            raise IncompatibleOptionsError(
                "attack=mgan_ai_anonymous needs fl.anonymous=true. Otherwise use attack=mgan_ai."
            )
        knowledge.require_plain_sgd()
        super().__init__(knowledge)
        self.config, self.linking = config, linking
        self.curves: Curves = {}
        self.linkers = {name: self._build_linker(name) for name in dict.fromkeys([*linking.methods, CONTROL_METHOD])}
        self.chains: dict[str, Chains] = {name: {} for name in self.linkers}
        self.chain_updates: dict[int, list[ObservedUpdate]] = {}  # the earliest in each chain of the first method

    def _build_linker(self, method: str) -> Linker:
        knowledge, linking = self.knowledge, self.linking
        if method == "raw_updates":
            return VotingLinker(describe_raw_update, linking.queue)
        with knowledge.streams.torch(method):
            if method == "siamese":
                descriptor = SiameseDescriptor(knowledge, linking.siamese, self.config.solver, linking.every)
                self.curves["Siamese loss"] = descriptor.losses
                return VotingLinker(descriptor, linking.queue)
            if method == CONTROL_METHOD:
                describe = partial(describe_labels, knowledge=knowledge)
            else:
                layer_name = find_dominant_dense_layer(knowledge.new_model(), knowledge.public.images)
                describe = partial(describe_row_space, layer_name=layer_name)
        return JointLinker(describe, linking.queue, knowledge.recipe.clients)

    def declare_scope(self, defenses: Sequence[DefenseDescription]) -> Scope:
        if self.linking.methods[0] != "joint":
            return declare_baseline("mgan_ai_anonymous with the joint linker")
        return declare_mgan_scope(self.config, defenses, "a server that links anonymous updates")

    def watches(self, round: int) -> bool:
        return round % self.linking.every == 0 and round // self.linking.every < self.linking.max_rounds

    def observe(self, observation: Observation) -> None:
        # Sorting by content makes every later choice independent of the order of arrival.
        fingerprints = [compute_fingerprint(update.delta.values()) for update in observation.updates]
        order = sorted(range(len(fingerprints)), key=fingerprints.__getitem__)
        updates = [ObservedUpdate(observation.weights, observation.updates[index]) for index in order]
        for name, linker in self.linkers.items():
            with self.knowledge.streams.torch("linking", name, observation.round):
                chains = linker.link_updates(updates)
            self.chains[name][observation.round] = [chain for _, chain in sorted(zip(order, chains, strict=True))]
        chains = self.chains[self.linking.methods[0]][observation.round]
        for index, observed in zip(order, updates, strict=True):
            earliest = self.chain_updates.setdefault(chains[index], [])
            if len(earliest) < self.config.rounds:
                earliest.append(observed)

    def conclude(self, model: nn.Module) -> Findings:
        if not self.chain_updates:
            return Failure("the server saw no update")
        methods = {name: chains for name, chains in self.chains.items() if name != CONTROL_METHOD}
        return Links(methods, self.chains[CONTROL_METHOD], self.reconstruct_chain, self.curves)

    def reconstruct_chain(self, chain: int) -> Findings:
        """Run the passive attack with `chain` as its victim."""
        reconstructor, window_size = Reconstructor(self.knowledge, self.config), self.config.rounds_per_fit
        others = [updates for other, updates in self.chain_updates.items() if other != chain][: self.config.max_others]
        for start in range(0, len(self.chain_updates[chain]), window_size):
            window = slice(start, start + window_size)
            other_updates = [updates[window] for updates in others if updates[window]]
            reconstructor.fit(self.chain_updates[chain][window], other_updates)
        return reconstructor.build_findings()

    def state_dict(self) -> dict[str, Any]:
        return {
            "linkers": {name: linker.state_dict() for name, linker in self.linkers.items()},
            "chains": self.chains,
            "earliest": {key: list(map(ObservedUpdate.pack, updates)) for key, updates in self.chain_updates.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, linker in self.linkers.items():
            linker.load_state_dict(state["linkers"][name])
        self.chains = state["chains"]
        self.chain_updates = {key: list(map(ObservedUpdate.unpack, items)) for key, items in state["earliest"].items()}
