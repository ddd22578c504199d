"""Each inversion attack reconstructs images, on architectures that it has no special code for.

The searches use few steps, so the PSNR thresholds are low. A digit's label alone gives about 12 dB.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet18

from fedbench.attacks.controls import compute_class_mean_images
from fedbench.attacks.inversion.analytic_inversion import solve_activations
from fedbench.attacks.inversion.labels import get_exact_errors
from fedbench.attacks.inversion.portfolio import Portfolio
from fedbench.evaluation.image_matching import match_images
from fedbench.experiment import run_experiment
from fedbench.models.normalization import NormalizedModel
from tests.attacks.inversion.test_case import DEFENSES
from tests.helpers import build_inversion_case, build_small_cnn, build_test_experiment, load_digits

SINGLE_CLIENT = "fl.clients=1 dataset.victim_rotation=0 dataset.public_samples=200 hardware=cpu"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner = nn.Conv2d(1, 12, 4, 4), nn.Conv2d(12, 12, 3, padding=1)
        self.down, self.head = nn.Conv2d(12, 64, 7), nn.Linear(64, 10)

    def forward(self, images):
        maps = functional.relu(self.stem(images), inplace=True)
        maps = functional.leaky_relu(maps + self.inner(maps), 0.1)
        return self.head(self.down(maps.view(len(maps), -1).view_as(maps)).relu().mean((2, 3)))


def measure_psnr(case, data, steps):
    recovery = Portfolio(case.knowledge, steps)(case)
    return match_images(data.images, recovery.data.images).compute_psnr().mean().item()


@pytest.mark.parametrize("pruned", [0, 50])
def test_analytic_inversion_solves_each_layer_input(pruned):
    data = load_digits()[1][5:6]
    case = build_inversion_case(
        Residual, data, lambda g: g | {"head.weight": g["head.weight"] * (torch.arange(64) >= pruned)}
    )
    constraints = solve_activations(
        case, compute_class_mean_images(data.labels, case.knowledge.public).images, get_exact_errors(case)
    )
    true_inputs = {layer.weight_name: layer.inputs for layer in case.model(data.images[None])[1]}
    assert [constraint.weight_name for constraint in constraints] == ["inner.weight", "down.weight", "head.weight"]
    for constraint in constraints:
        torch.testing.assert_close(
            constraint.values, constraint.measure(true_inputs[constraint.weight_name]), atol=2e-3, rtol=0
        )


def test_analytic_inversion_of_a_resnet_tolerates_rounding_error():
    data = load_digits()[1][3:4]
    case = build_inversion_case(lambda: NormalizedModel(resnet18(num_classes=10), [0.5] * 3, [0.5] * 3), data, lr=0.003)
    constraints = solve_activations(
        case, compute_class_mean_images(data.labels, case.knowledge.public).images, get_exact_errors(case)
    )
    assert constraints[0].weight_name == "network.layer1.0.conv1.weight"
    assert constraints[0].error < 1e-6


@pytest.mark.parametrize(("defense", "min_psnr"), [("none", 24), ("clip", 21), ("soteria", 21), ("sparsify", 16)])
def test_single_image_is_reconstructed(defense, min_psnr):
    data = load_digits()[1][7:8]
    assert measure_psnr(build_inversion_case(build_small_cnn, data, DEFENSES[defense]), data, 120) > min_psnr


def test_batch_with_repeated_labels_is_reconstructed():
    data = load_digits()[1][torch.tensor([0, 1, 9])]
    assert measure_psnr(build_inversion_case(build_small_cnn, data), data, 50) > 15


def test_update_of_several_local_steps_is_inverted():
    data = load_digits()[1][::14]
    assert (
        measure_psnr(build_inversion_case(build_small_cnn, data, local_epochs=2, batch_size=1, lr=0.02), data, 50) > 16
    )


def test_batch_norm_in_train_mode_is_inverted():
    def build():
        model = build_small_cnn()
        model.insert(1, nn.BatchNorm2d(8))
        return model

    data = load_digits()[1][::14]
    assert measure_psnr(build_inversion_case(build, data, mode="train"), data, 60) > 16


@pytest.mark.parametrize(
    ("overrides", "min_psnr"),
    [
        ("attack=inversion model=small_vit attack.steps=100", 25),
        ("attack=inversion model=mlp attack.steps=100 fl.rounds=3 attack.round=3", 30),
        ("attack=dlg model=lenet attack.steps=15 attack.restarts=1", 18),
        ("attack=idlg model=lenet attack.steps=15 attack.restarts=1", 18),
        ("attack=inverting_gradients model=mlp attack.steps=150 attack.restarts=2", 18),
        ("attack=gradinversion model=mlp attack.steps=400 attack.restarts=2 attack.tv=0.0", 18),
    ],
)
def test_attack_reconstructs_a_client_image(overrides, min_psnr):
    card = run_experiment(build_test_experiment(overrides, SINGLE_CLIENT)).card
    assert card.metrics["psnr"].value > min_psnr
    assert card.verdict == "leaks"


@pytest.mark.parametrize(
    "search",
    [
        "cma attack.cma.generations=25 attack.cma.population=50 attack.cma.sigma=0.5",
        "adam attack.adam.steps=60",
        "lbfgs attack.lbfgs.steps=3",
        "bayes attack.bayes.evaluations=120 attack.bayes.initial=40",
    ],
)
def test_each_ggl_optimizer_beats_the_control(search):
    overrides = (
        f"attack=ggl model=mlp prior=pca attack.prior.components=16 attack.penalty=0.0 attack.optimizer={search}"
    )
    published_loss = "attack.refinement.steps=0 attack.relative=false"
    metrics = run_experiment(build_test_experiment(overrides, published_loss, SINGLE_CLIENT)).card.metrics
    assert metrics["psnr_advantage"].value > 1
    assert metrics["label_accuracy"].value == 1


def test_attack_is_deterministic_and_does_not_affect_training():
    results = [
        run_experiment(
            build_test_experiment(
                "experiment=smoke_ggl attack.cma.generations=3 attack.refinement.steps=3 defense=noise", SINGLE_CLIENT
            )
        )
        for _ in range(2)
    ]
    assert results[0].card.arrays["samples"].equal(results[1].card.arrays["samples"])
    plain = run_experiment(
        build_test_experiment("attack=none model=mgan_cnn fl=single_step defense=noise", SINGLE_CLIENT)
    )
    assert plain.history == results[0].history


@pytest.mark.parametrize("setting", ["fl.anonymous=true", "defense=secure_aggregation"])
def test_updates_without_senders_are_scored_against_their_own_images(setting):
    card = run_experiment(
        build_test_experiment("attack=inversion model=mlp attack.steps=60 fl.clients=3", setting)
    ).card
    assert len(card.arrays["samples"]) == 3
    assert card.metrics["psnr"].value > 20
    assert card.metrics["psnr"].n == (1 if "secure" in setting else 3)


def test_no_leak_found_requires_an_attack_that_succeeds_undefended(monkeypatch):
    monkeypatch.setattr("fedbench.attacks.inversion.settings.FULL_BUDGET_STEPS", 22)  # shortens the repeated attack
    strong_noise = "model=mlp fl.clients=16 defense=noise defense.noise.sigma=30"
    assert (
        run_experiment(build_test_experiment("attack=inversion attack.steps=20", strong_noise)).card.verdict
        == "no_leak_found"
    )
    weak_attack = "attack=inverting_gradients attack.steps=1 attack.restarts=1"
    assert run_experiment(build_test_experiment(weak_attack, strong_noise)).card.verdict == "inconclusive"
