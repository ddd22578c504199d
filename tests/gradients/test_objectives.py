import pytest
import torch
from bench.representatives import BuiltGradient
from torch import nn
from torch.nn.functional import cross_entropy

from fedbench.attacks.label_inference import apportion_labels, estimate_class_shares
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.gradients.capturing_model import CapturingModel
from fedbench.gradients.dense_gradient import DenseGradient
from fedbench.gradients.inner_products import TargetGradient
from fedbench.gradients.objectives import WholeGradient, compute_total_variation
from fedbench.gradients.optimizers import minimize_with_adam, minimize_with_lbfgs
from fedbench.gradients.surrogate_relu import use_surrogate_relu
from tests.helpers import TINY, generate_noise_images, record_observations


def compute_gradient(model, data):
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(cross_entropy(model(data.images), data.labels), parameters)
    return dict(zip(names, gradients, strict=True))


def build_dense_model(width):
    torch.manual_seed(width)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, width), nn.ReLU(inplace=True), nn.Linear(width, 3))


@pytest.mark.parametrize(("width", "count"), [(10, 3), (30, 5), (6, 9)])
def test_factored_cosine_matches_the_materialized_cosine(width, count):
    model, truth, other = build_dense_model(width), generate_noise_images(count), generate_noise_images(count, 1)
    target = compute_gradient(model, truth)["1.weight"]
    candidate = compute_gradient(model, type(other)(other.images, truth.labels))["1.weight"]
    objective = DenseGradient(model, model[1], target, truth.labels, 3, span=0.0)

    def build_damper(basis):
        return torch.eye(len(basis)) + basis * (objective.damping.sqrt() - 1) @ basis.T

    damped_candidate, damped_target = (
        build_damper(objective.columns) @ matrix @ build_damper(objective.rows) for matrix in (candidate, target)
    )
    expected = 1 - torch.cosine_similarity(damped_candidate.flatten(), damped_target.flatten(), 0)
    torch.testing.assert_close(objective(other.images.requires_grad_()), expected, atol=1e-4, rtol=1e-4)


def test_loss_is_zero_only_for_the_true_images():
    model, truth = build_dense_model(12), generate_noise_images(4)
    target = compute_gradient(model, truth)
    for objective in (
        *(
            WholeGradient(CapturingModel(model, truth.images), TargetGradient(target), truth.labels, distance)
            for distance in ("squared", "cosine", "layer_cosine")
        ),
        DenseGradient(frozen := build_dense_model(12), frozen[1], target["1.weight"], truth.labels, 3, span=5.0),
    ):
        assert objective(truth.images.requires_grad_()).abs() < 1e-4
        assert objective(generate_noise_images(4, 1).images.requires_grad_()) > 1e-2


def test_surrogate_relu_keeps_the_first_derivative_exact():
    data = generate_noise_images(5)
    torch.testing.assert_close(
        compute_gradient(use_surrogate_relu(build_dense_model(8), 0.3), data),
        compute_gradient(build_dense_model(8), data),
    )


@pytest.mark.parametrize("has_bias", [True, False])
def test_labels_are_inferred_from_an_update(has_bias):
    population, knowledge, (observation,) = record_observations("attack=none fl=fedsgd fl.rounds=1")
    for update, client in zip(observation.updates, population.clients, strict=True):
        if not has_bias:
            update.delta.popitem()
        shares = estimate_class_shares(ObservedUpdate(observation.weights, update), knowledge)
        assert shares.minimum(client.labels.bincount(minlength=10) / len(client)).sum() > 0.85


def test_mean_gradient_is_recovered_from_several_steps_with_momentum():
    population, knowledge, (observation,) = record_observations(
        TINY, "attack=none fl.rounds=1 fl.lr=1e-5 fl.local_epochs=4 fl.momentum=0.5"
    )
    observed_update = ObservedUpdate(observation.weights, observation.updates[0])
    name, expected = compute_gradient(observed_update.build_model(knowledge, 0), population.clients[0]).popitem()
    torch.testing.assert_close(observed_update.compute_gradient(knowledge)[name], expected, atol=2e-3, rtol=0)


def test_apportioned_labels_sum_to_the_count():
    assert apportion_labels(torch.tensor([0.5, 0.0, 1.0, 0.5]), 5).tolist() == [0, 2, 2, 2, 3]
    assert not len(apportion_labels(torch.zeros(3), 5))


def test_total_variation_matches_a_known_value():
    image = torch.tensor([[[[0.0, 0.3], [0.4, 1.0]]]])
    assert compute_total_variation(image, 1.25).item() == pytest.approx(0.25**1.25, rel=1e-4)


@pytest.mark.parametrize(
    "minimize", [minimize_with_lbfgs, lambda loss, start, steps: minimize_with_adam(loss, start, steps=steps, lr=0.1)]
)
def test_optimizers_respect_the_unit_bounds(minimize):
    optimum = torch.tensor([-1.0, 0.25, 2.0])
    solution, _ = minimize(lambda images: (images - optimum).square().sum(), torch.full([3], 0.5), steps=150)
    torch.testing.assert_close(solution, optimum.clamp(0, 1), atol=1e-2, rtol=0)


def test_dense_objective_matches_the_reference_value_and_gradient():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 3)
    )
    truth, results = generate_noise_images(2), []
    target = compute_gradient(model, truth)["3.weight"]
    for kind in (BuiltGradient, DenseGradient):
        images = generate_noise_images(2, 1).images.requires_grad_()
        value = kind(model, model[3], target, truth.labels, 3, 5.0)(images)
        results.append((value, *torch.autograd.grad(value, images)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
