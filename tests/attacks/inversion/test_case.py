"""What is estimated from an update before any search: its defense, its labels, and the mismatch of candidate data."""

import pytest
import torch
from torch import nn

from fedbench.attacks.inversion.labels import infer_labels, infer_labels_by_row_sum
from fedbench.attacks.inversion.local_steps import find_epoch_orders
from fedbench.defenses.postprocessors.compression import mask_lowest
from fedbench.errors import UserError
from tests.helpers import build_inversion_case, build_small_cnn, load_digits

DEFENSES = {
    "none": lambda gradient: gradient,
    "noise": lambda gradient: {name: value + 0.05 * torch.randn_like(value) for name, value in gradient.items()},
    "clip": lambda gradient: {name: value / max(value.norm() / 0.123, 1) for name, value in gradient.items()},
    "sparsify": lambda gradient: {name: value * ~mask_lowest(value.abs(), 0.9) for name, value in gradient.items()},
    "soteria": lambda gradient: gradient | {"9.weight": gradient["9.weight"] * (torch.arange(48) < 9)},
}


@pytest.mark.parametrize("defense", DEFENSES)
@pytest.mark.parametrize("image", [0, 9, 20])
def test_defense_and_label_are_estimated_from_the_update(defense, image):
    data = load_digits()[1][image : image + 1]
    case = build_inversion_case(build_small_cnn, data, DEFENSES[defense])
    estimate = case.defense
    detected = {
        "noise": estimate.is_noisy,
        "clip": estimate.clipping.per_layer,
        "sparsify": estimate.is_sparsified,
        "soteria": not estimate.is_sparsified and "9.weight" in estimate.pruning_thresholds,
    }
    assert [name for name in detected if detected[name]] == [defense] * (defense != "none")
    assert estimate.noise_std == pytest.approx(0.05 * (defense == "noise"), rel=0.3, abs=1e-6)
    assert infer_labels(case) == data.labels
    if defense != "noise":
        assert infer_labels_by_row_sum(case) == data.labels
        assert case.mismatch(data) < 1e-4
    if defense == "clip":
        assert estimate.clipping.bound == pytest.approx(0.123)


@pytest.mark.parametrize(
    ("images", "recipe"),
    [
        ([0, 1, 2, 9, 10], {}),
        ([0, 1, 2, 9, 10], {"local_epochs": 3}),
        ([0, 1, 2], {"local_epochs": 5, "batch_size": 2, "lr": 0.1}),
    ],
)
def test_repeated_labels_are_counted(images, recipe):
    data = load_digits()[1][torch.tensor(images)]
    assert infer_labels(build_inversion_case(build_small_cnn, data, **recipe)).tolist() == data.labels.tolist()
    assert data.labels.tolist().count(0) == 3


def test_weight_decay_is_removed():
    data = load_digits()[1][:1]
    plain = build_inversion_case(build_small_cnn, data)
    weights = plain.observed.weights
    decayed = build_inversion_case(
        build_small_cnn, data, lambda gradient: {n: v + 0.01 * weights[n] for n, v in gradient.items()}
    )
    torch.testing.assert_close(decayed.gradient, plain.gradient, atol=1e-5, rtol=1e-3)


def build_batch_norm_model():
    return nn.Sequential(nn.Conv2d(1, 4, 5, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))


@pytest.mark.parametrize(
    ("build", "recipe"),
    [(build_small_cnn, {}), (build_small_cnn, {"momentum": 0.9, "proximal": 0.5}), (build_batch_norm_model, {})],
)
def test_true_data_has_zero_mismatch_after_several_local_steps(build, recipe):
    data = load_digits()[1][::10]
    case = build_inversion_case(build, data, local_epochs=5, batch_size=2, shuffle=False, mode="train", **recipe)
    assert len(data) == 3
    assert case.mismatch(data) < 1e-5
    torch.testing.assert_close(case.replay_training(data), case.gradient, atol=1e-4, rtol=1e-3)
    assert case.mismatch(load_digits()[1][1::10]) > 0.05


def test_order_of_shuffled_epochs_is_recovered():
    data = load_digits()[1][::10]
    case = build_inversion_case(build_small_cnn, data, local_epochs=5, batch_size=2)
    assert case.mismatch(data, find_epoch_orders(case, data)) < 1e-3 < case.mismatch(data)


def test_update_without_the_class_head_uses_the_last_layer_that_it_has():
    def build_with_frozen_head():
        model = build_small_cnn()
        model[-1].requires_grad_(False)
        return model

    data = load_digits()[1][:1]
    case = build_inversion_case(build_with_frozen_head, data)
    assert (case.head_name, case.has_class_head) == ("7.weight", False)
    assert infer_labels(case) == data.labels


def test_update_without_a_dense_or_convolutional_layer_is_rejected():
    def build_with_only_batch_norm_trainable():
        model = build_batch_norm_model().requires_grad_(False)
        model[1].requires_grad_()
        return model

    with pytest.raises(UserError, match="dense or convolutional layer"):
        build_inversion_case(build_with_only_batch_norm_trainable, load_digits()[1][:1])
