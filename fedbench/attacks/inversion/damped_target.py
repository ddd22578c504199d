"""The observed gradient with its dominant singular directions damped, since they are similar for all images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.attacks.inversion.case import Case
from fedbench.federation.messages import Weights
from fedbench.gradients.capturing_model import FactoredGradient, Gradients
from fedbench.gradients.inner_products import EPSILON, GradientInnerProducts, TargetGradient

MAX_DAMPED_RANK = 48
# Squared singular values above this fraction of the largest are damped. Sparsification corrupts the weak directions.
DAMPING, SPARSIFIED_DAMPING = 0.003, 0.03


@dataclass(frozen=True)
class _GradientDamping:
    basis: Tensor
    shrinkage: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return rows - (rows @ self.basis * self.shrinkage) @ self.basis.T


class DampedTarget:
    """The target of the guided search.

    Args:
        case: The update to invert.
        gradients: Any candidate's gradients. They determine which tensors are compared, and their layout.

    Attributes:
        observed: The observed gradient of each of those tensors, as a matrix or a vector.
        target: The same after damping.
        sizes: The number of entries in each tensor.
        is_weight: Whether each tensor is a matrix.
        maybe_clipped: Whether each tensor may have been clipped.
    """

    def __init__(self, case: Case, gradients: Gradients) -> None:
        self.defense = case.defense
        self.observed: Weights = {}
        self._dampers: dict[str, tuple[_GradientDamping, _GradientDamping]] = {}
        for name, candidate in gradients.items():
            to_matrix = _flatten_gradient if isinstance(candidate, Tensor) else candidate.layer.to_matrix
            self.observed[name] = to_matrix(case.gradient[name]).contiguous()
            if self.observed[name].ndim == 2:
                self._fit_dampers(name)
        self.target = TargetGradient({name: self._damp_matrix(name, value) for name, value in self.observed.items()})
        self.sizes = torch.tensor([value.numel() for value in self.observed.values()]).to(self.target.squared_norms)
        self.is_weight = self.sizes.new_tensor(self.target.is_weight).bool()
        self.maybe_clipped = self.is_weight.new_tensor([name in self.defense.maybe_clipped for name in self.observed])

    @torch.no_grad()
    def impute_pruned_entries(self, gradients: Gradients) -> None:
        """Replace the target's pruned entries with those of one candidate's `gradients`, clamped to the threshold."""
        imputed = dict(self.target.gradient)
        for name in self.defense.pruning_thresholds.keys() & self.observed.keys():
            candidate, observed, limit = gradients[name], self.observed[name], self.defense.pruning_thresholds[name]
            estimate = (candidate if isinstance(candidate, Tensor) else candidate.materialize()).reshape(observed.shape)
            imputed[name] = self._damp_matrix(name, observed.where(observed != 0, estimate.clamp(-limit, limit)))
        self.target = TargetGradient(imputed)

    def compute_inner_products(self, gradients: Gradients) -> GradientInnerProducts:
        """Damp one candidate's `gradients` and compare them. Tensors that may be clipped are scaled down to match."""
        damped = dict(gradients)
        for name, candidate in gradients.items():
            if isinstance(candidate, Tensor):
                damped[name] = self._damp_matrix(name, _flatten_gradient(candidate[0]))[None]
            elif dampers := self._dampers.get(name):
                errors, inputs = dampers[0](candidate.errors), dampers[1](candidate.inputs)
                damped[name] = FactoredGradient(candidate.layer, errors, inputs)
        (dots,), (squared_norms,) = self.target.compute_inner_products(damped)
        factor = (self.target.squared_norms / (squared_norms.detach() + EPSILON)).sqrt().clamp_max(1)
        return GradientInnerProducts(dots, squared_norms).rescale(factor.where(self.maybe_clipped, 1))

    def _fit_dampers(self, name: str) -> None:
        matrix, damping = self.observed[name], SPARSIFIED_DAMPING if self.defense.is_sparsified else DAMPING
        left, values, right = torch.svd_lowrank(matrix, q=min(MAX_DAMPED_RANK, *matrix.shape))
        energies = values.square()
        noise_energy = 4 * self.defense.noise_std**2 * (matrix.shape[0] ** 0.5 + matrix.shape[1] ** 0.5) ** 2
        floor = max(damping * energies[0].item(), energies[-1].item(), noise_energy, EPSILON)
        if (is_damped := energies > floor).any():
            shrinkage = 1 - (floor / energies[is_damped]) ** 0.25  # applied on both sides, hence the fourth root
            self._dampers[name] = (
                _GradientDamping(left[:, is_damped], shrinkage),
                _GradientDamping(right[:, is_damped], shrinkage),
            )

    def _damp_matrix(self, name: str, matrix: Tensor) -> Tensor:
        if name not in self._dampers:
            return matrix
        damp_outputs, damp_inputs = self._dampers[name]
        return damp_inputs(damp_outputs(matrix.T).T).contiguous()


def _flatten_gradient(weight: Tensor) -> Tensor:
    """Return `weight` as a matrix, or as a vector if at most one dimension exceeds 1."""
    weight = torch.atleast_1d(weight.squeeze())
    return weight.flatten(1) if weight.ndim > 2 else weight
