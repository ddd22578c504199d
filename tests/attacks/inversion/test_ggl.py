"""GGL's loss on the final layers, and its refinement."""

import pytest
import torch
from torch import nn

from fedbench._internal.migrations import ADDED_GGL_KEYS, compute_released_job_id
from fedbench.attacks.inversion.ggl import LatentSolver, select_final_layers
from fedbench.attacks.inversion.latent_refinement import LatentRefinement, measure_sensitivities
from fedbench.config import compose, resolve_config
from fedbench.gradients.objectives import WholeGradient
from fedbench.models.priors.base import Prior, PriorContext
from fedbench.models.priors.linear import PrincipalComponents, compute_principal_components
from tests.helpers import build_inversion_case, load_digits


def build_model():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(144, 10)),
    )


def clip_whole(gradient):
    norm = torch.stack([value.norm() for value in gradient.values()]).norm()
    return {name: value * 0.1 / norm for name, value in gradient.items()}


def sparsify(gradient):
    return {name: value * (value.abs() > value.abs().quantile(0.8)) for name, value in gradient.items()}


def zero_head(gradient):
    return {name: value * (not name.startswith("7.")) for name, value in gradient.items()}


@pytest.mark.parametrize(
    ("count", "defend", "expected"),
    [(1, dict, "7"), (2, dict, "347"), (3, dict, "01347"), (None, dict, "01347"), (1, zero_head, "347")],
)
def test_final_layers_include_their_normalization(count, defend, expected):
    target = select_final_layers(build_inversion_case(build_model, load_digits()[1][:1], defend), count)
    assert target.names == [f"{index}.{kind}" for index in expected for kind in ("weight", "bias")]


@pytest.mark.parametrize("defend", [dict, clip_whole, sparsify])
def test_only_the_true_image_matches_the_final_layers(defend):
    digits = load_digits()[1][:4]
    case = build_inversion_case(build_model, digits[:1], defend)
    target = select_final_layers(case, 2)
    distances = WholeGradient(case.model, target, digits.labels[:1], "squared").compute_distances(
        digits.images[:, None]
    )
    relative_distances = distances / target.squared_norms.sum()
    assert relative_distances[0] < 1e-4 and relative_distances[1:].min() > 1e-2


class OpaqueGenerator(PrincipalComponents):
    def forward(self, latents):
        return super().forward(latents.detach())


def build_prior(case, generator_type=PrincipalComponents):
    public = case.knowledge.public
    mean = public.images.mean(0)
    generator = generator_type(mean, compute_principal_components(public.images - mean, 32)[1])
    return Prior(generator, 32, PriorContext(public, 10, case.knowledge.cache, case.knowledge.fabric))


def solve_case(case, prior, steps):
    torch.manual_seed(0)
    options = {"generations": 2, "population": 18, "sigma": 1.0}
    return LatentSolver(prior, "cma", options, 1, 0.1, 2, True, LatentRefinement(steps, 0.3))(case)


@pytest.mark.parametrize("defend", [clip_whole, sparsify])
def test_refinement_reduces_the_error_of_a_short_search(defend):
    data = load_digits()[1][:1]
    case = build_inversion_case(build_model, data, defend)
    coarse, refined = (solve_case(case, build_prior(case), steps).data.images - data.images for steps in (0, 40))
    assert refined.square().mean() < 0.75 * coarse.square().mean()


def test_a_generator_without_gradients_is_not_refined():
    case = build_inversion_case(build_model, load_digits()[1][:1])
    assert solve_case(case, build_prior(case, OpaqueGenerator), 5).method == "latent search by cma"


def test_sensitivities_are_the_relative_norms_of_linear_axes():
    knowledge = build_inversion_case(build_model, load_digits()[1][:1]).knowledge
    mean, norms = torch.full([1, 28, 28], 0.5), torch.arange(40.0)
    generator = PrincipalComponents(mean, 1e-3 * norms.view(-1, 1, 1, 1) * mean)
    prior = Prior(generator, 40, PriorContext(knowledge.public, 10, knowledge.cache, knowledge.fabric))
    actual = measure_sensitivities(prior, torch.tensor(0))
    torch.testing.assert_close(actual, norms / norms.square().mean().sqrt(), rtol=0, atol=1e-3)


def test_the_former_defaults_identify_the_job_of_the_release():
    overrides = "attack=ggl prior=dcgan attack.layers=null attack.relative=false attack.refinement.steps=0"
    config = resolve_config(compose(overrides.split()))
    released_attack = {key: value for key, value in config["attack"].items() if key not in ADDED_GGL_KEYS}
    assert compute_released_job_id(config) == compute_released_job_id(config | {"attack": released_attack})
