"""Client-level differential privacy: clip each update, and add Gaussian noise at the client or to the sum."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from fedbench.defenses.aggregators.confidential import EnclaveAggregator
from fedbench.defenses.participation import IntermittentParticipation
from fedbench.defenses.postprocessors.compression import Quantization, Sparsification
from fedbench.defenses.postprocessors.perturbation import GradientClipping, GradientNoise, add_gaussian_noise, clip_norm
from fedbench.defenses.postprocessors.soteria import FeaturePruning
from fedbench.defenses.privacy.accountant import ADD_OR_REMOVE_ONE, GaussianEvent, PrivacyAccountant
from fedbench.federation.hooks import Adversary, Defense, Deployment, Guarantee
from fedbench.federation.messages import Update, clone_weights, get_persistent_buffers, get_trainable_parameters
from fedbench.tasks.base import Examples

SERVER = "the server, which sees what every client sends and who takes part"
OUTSIDER = "an outsider who sees only the global models"

# A defense that is not listed here voids the guarantee. The types are exact, since a subclass may do anything.
PASS_THROUGH_TYPES = {Defense, IntermittentParticipation}  # a plain Defense only carries an aggregator
POSTPROCESSING_TYPES = PASS_THROUGH_TYPES | {GradientNoise, GradientClipping, Sparsification, Quantization}
CLIENT_LOCAL_TYPES = POSTPROCESSING_TYPES | {FeaturePruning}  # these read at most one client's data

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ClientLevelPrivacy(Defense):
    """The Gaussian mechanism on whole updates. Clients also withhold their buffers and true sample counts.

    Attributes:
        deployment: Provides the training configuration and the random streams.
        placement: `local` if each client adds noise, `central` if the server adds it to the sum.
        noise_multiplier: The noise's standard deviation divided by `bound`.
        bound: The maximum L2 norm of an update, in units of the weights.
        delta: The delta at which epsilon is reported.
        nominal_samples: The sample count that every client reports, unless `fl.samples_per_round` is set. None: 1.
    """

    deployment: Deployment
    placement: Literal["local", "central"]
    noise_multiplier: float
    bound: float
    delta: float
    nominal_samples: int | None = None
    update_mechanisms = frozenset({"clipping", "gaussian_noise"})

    def __post_init__(self) -> None:
        self.training = self.deployment.recipe
        self.sigma = self.noise_multiplier * self.bound
        # A true count would leak information about the data, and would let a large client outweigh the bound.
        self.reported_samples = self.training.samples_per_round or self.nominal_samples or 1
        self.upload_counts: Counter[int] = Counter()
        self._has_warned = False
        if self.placement == "central":  # the server sees updates before the noise is added
            self.update_mechanisms = frozenset({"clipping"})

    def transform(self, update: Update, model: nn.Module, data: Examples) -> Update:
        assert update.sender is not None
        delta = clip_norm(update.delta, self.bound)
        if self.placement == "local":
            # Keyed by the upload count, so that a client that is queried twice in a round never repeats its noise.
            with self.deployment.streams.torch("local", update.sender, self.upload_counts[update.sender]):
                delta = add_gaussian_noise(delta, self.sigma)
        self.upload_counts[update.sender] += 1
        buffers = clone_weights(get_persistent_buffers(model))
        if not self._has_warned and not all(value.equal(update.buffers[name]) for name, value in buffers.items()):
            log.warning(
                "defense=dp withholds buffers, so the global model's BatchNorm statistics keep their initial values. "
                "For better accuracy, set fl.mode=eval or use a model without BatchNorm."
            )
            self._has_warned = True
        return replace(update, delta=delta, buffers=buffers, samples=self.reported_samples)

    def release(self, round: int, mean: Update | None, model: nn.Module) -> Update | None:
        if self.placement == "local":
            return mean
        # Neither the divisor nor whether the model changes may reveal how many clients responded.
        expected_count = self.training.cohort_size * (1 - self.training.dropout)
        if mean is None:
            total = {name: torch.zeros_like(value) for name, value in get_trainable_parameters(model).items()}
        else:
            total = {name: value * mean.contributors for name, value in mean.delta.items()}
        with self.deployment.streams.torch("central", round):
            delta = {name: value / expected_count for name, value in add_gaussian_noise(total, self.sigma).items()}
        return Update(delta, clone_weights(get_persistent_buffers(model)), self.reported_samples)

    def guarantees(self, rounds: int, stack: Sequence[Defense], adversary: Adversary) -> dict[str, Guarantee]:
        # An active adversary could have queried one client in every round, depending on what it observed.
        upload_count = max([*self.upload_counts.values(), rounds if adversary.interferes else 0])
        server = PrivacyAccountant(self.delta, SERVER)
        if self.placement == "central":
            return {
                "epsilon": server.build_void_guarantee("it adds the noise itself"),
                "epsilon_outsider": self._account_for_outsider(rounds, upload_count, stack, adversary),
            }
        if reason := self._find_violation(stack, POSTPROCESSING_TYPES):
            return {"epsilon": server.build_void_guarantee(reason)}
        return {"epsilon": self._account_without_sampling(server, upload_count)}

    def _account_for_outsider(
        self, rounds: int, upload_count: int, stack: Sequence[Defense], adversary: Adversary
    ) -> Guarantee:
        accountant = PrivacyAccountant(self.delta, OUTSIDER)
        aggregator_types = {type(defense.aggregator) for defense in stack if defense.aggregator}
        reason = self._find_violation(stack, PASS_THROUGH_TYPES)
        if adversary.interferes:
            reason = "the attack interferes with the training that the accountant assumes"
        elif aggregator_types - {EnclaveAggregator}:
            reason = "the aggregation may round or reweigh updates after they are clipped"
        if reason:
            return accountant.build_void_guarantee(reason)
        # An enclave aborts small rounds, so one client's presence could decide whether all the other updates count.
        if self.training.sampling != "poisson" or aggregator_types:
            return self._account_without_sampling(accountant, upload_count)
        accountant, rate = replace(accountant, adjacency=ADD_OR_REMOVE_ONE), self.training.sampling_rate
        accountant.record_event(GaussianEvent(self.noise_multiplier, rounds, rate))
        return accountant.build_guarantee(f"{_format_rounds(rounds)} of hidden Poisson sampling at rate {rate:.3g}")

    def _account_without_sampling(self, accountant: PrivacyAccountant, upload_count: int) -> Guarantee:
        accountant.record_event(GaussianEvent(self.noise_multiplier, upload_count))
        basis = f"{_format_rounds(upload_count)}, the most that any client joined, with no credit for sampling"
        return accountant.build_guarantee(basis)

    def _find_violation(self, stack: Sequence[Defense], allowed_later_types: set[type[Defense]]) -> str | None:
        """Return why the guarantee does not hold in `stack`, or None if it does."""
        if not self.noise_multiplier:
            return "no noise is added"
        for defense in stack:
            if defense is not self and type(defense) not in CLIENT_LOCAL_TYPES:
                return f"what {type(defense).__name__} does with private data is not accounted for"
        if any(type(defense) not in allowed_later_types for defense in stack[stack.index(self) + 1 :]):
            return "a later defense reads the data again or may break the bound, so list dp last"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"joined": dict(self.upload_counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.upload_counts = Counter(state["joined"])


def _format_rounds(count: int) -> str:
    return "1 round" if count == 1 else f"{count} rounds"
