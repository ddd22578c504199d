import pytest
import torch
from torch import nn

from fedbench.defenses.postprocessors import soteria
from fedbench.defenses.postprocessors.compression import Quantization, Sparsification, mask_lowest
from fedbench.defenses.settings import Clip, Noise, Quantize, Soteria, Sparsify
from fedbench.errors import UserError
from fedbench.federation.messages import Update
from tests.defenses.helpers import flatten_tensors
from tests.helpers import RecordingAdversary, build_toy_federation, generate_noise_images

STACK = [
    Soteria(rate=0.8, max_images=8),
    Clip(bound=0.1, per_layer=True),
    Noise(sigma=0.1),
    Sparsify(rate=0.9),
    Quantize(bits=4),
]


def build_wide_model():
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 100), nn.ReLU(), nn.Linear(100, 3))


def observe_update(*defenses, **options):
    """Return a client's update, and that update divided by the negative effective step value."""
    recorder = RecordingAdversary()
    federation = build_toy_federation(
        [6], model=build_wide_model, adversary=recorder, defenses=defenses, **options
    ).train()
    (update,) = recorder.observations[0].updates
    return update, {name: delta / -federation.recipe.get_effective_step_size(6) for name, delta in update.delta.items()}


for_all_training_options = pytest.mark.parametrize(
    "options", [{"lr": 0.01}, {"lr": 0.1, "batch_size": 2, "momentum": 0.5}]
)


@for_all_training_options
def test_noise_is_in_units_of_the_gradient(options):
    added = flatten_tensors(observe_update(Noise(sigma=0.1), **options)[1]) - flatten_tensors(
        observe_update(**options)[1]
    )
    assert added.std().item() == pytest.approx(0.1, rel=0.05)
    assert abs(added.mean()) < 0.01


@for_all_training_options
def test_clipping_scales_only_tensors_above_the_bound(options):
    undefended = observe_update(**options)[1]
    assert min(value.norm() for value in undefended.values()) < 0.1 < max(value.norm() for value in undefended.values())
    by_layer = {name: value / max(1, value.norm() / 0.1) for name, value in undefended.items()}
    torch.testing.assert_close(observe_update(Clip(bound=0.1, per_layer=True), **options)[1], by_layer)
    jointly_clipped = flatten_tensors(observe_update(Clip(bound=0.1, per_layer=False), **options)[1])
    torch.testing.assert_close(jointly_clipped, 0.1 * flatten_tensors(undefended) / flatten_tensors(undefended).norm())
    assert flatten_tensors(observe_update(Clip(bound=1e6, per_layer=False), **options)[1]).equal(
        flatten_tensors(undefended)
    )


def test_sparsification_keeps_the_largest_entries_of_each_tensor():
    weight = torch.arange(-60.0, 40).reshape(1, 4, 5, 5).to(memory_format=torch.channels_last) + 0.25
    update = Update({"weight": weight, "bias": torch.tensor([0.1, -0.2]), "tied": torch.ones(10)}, {}, 1)
    delta = Sparsification(0.9).transform(update, None, None).delta
    assert delta["weight"].equal(weight.where(weight < -50, 0))
    assert delta["bias"].equal(torch.tensor([0, -0.2]))
    assert delta["tied"].sum() == 1
    assert mask_lowest(torch.arange(100.0), 0.29).sum() == 29


@pytest.mark.parametrize("bits", [2, 8])
def test_quantization_rounds_to_the_nearest_level_and_preserves_zero(bits):
    weight = torch.linspace(-1, 3, 5000).index_fill(0, torch.tensor([7]), 0)
    delta = Quantization(bits).transform(Update({"weight": weight, "zero": torch.zeros(3)}, {}, 1), None, None).delta
    assert len(delta["weight"].unique()) < 2**bits
    assert (delta["weight"] - weight).abs().max() <= 3 / (2**bits - 2) + 1e-6
    assert delta["weight"][7] == 0
    assert not delta["zero"].any()


def compute_reference_scores(model, images):
    images = images.clone().requires_grad_()
    features = model[:-1](images)
    scores = torch.zeros(features.shape[1])
    for index, feature in enumerate(features.T):
        (gradient,) = torch.autograd.grad(feature.sum(), images, retain_graph=True)
        scores[index] = sum(
            image_gradient.norm() / value.abs()
            for image_gradient, value in zip(gradient, feature.detach(), strict=True)
            if value
        )
    return scores


@pytest.mark.parametrize(("count", "training"), [(1, False), (5, False), (5, True)])
def test_batched_soteria_scores_match_reference(count, training, monkeypatch):
    monkeypatch.setattr(soteria, "MAX_JACOBIAN_ENTRIES", 500)
    torch.manual_seed(0)
    model, images = build_wide_model().train(training), generate_noise_images(count).images.requires_grad_()
    name, features = soteria.capture_head_input(model, images)
    assert name == "6.weight"
    expected = compute_reference_scores(model, images.detach())
    torch.testing.assert_close(soteria.compute_feature_scores(features, images), expected, rtol=1e-3, atol=1e-5)


def test_soteria_scores_with_received_weights_and_changes_only_pruned_columns():
    options = {"lr": 0.5, "local_epochs": 3, "mode": "eval"}
    federation = build_toy_federation([6], model=build_wide_model)
    scores = compute_reference_scores(federation.model.eval(), federation.clients[0].images)
    expected = observe_update(Noise(sigma=0.1), **options)[0].delta
    expected["6.weight"][:, scores.argsort()[:80]] = 0
    torch.testing.assert_close(observe_update(Noise(sigma=0.1), STACK[0], **options)[0].delta, expected, rtol=0, atol=0)


def test_soteria_respects_max_images_and_handles_zero_features():
    model, batches = build_wide_model(), []
    nn.init.constant_(model[4].bias, -100)
    model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    update = Update({"6.weight": torch.ones(3, 100)}, {}, 20)
    assert (
        soteria.FeaturePruning(0.8, 4).transform(update, model, generate_noise_images(20)).delta["6.weight"].sum() == 60
    )
    assert batches == [4]


def test_soteria_requires_a_dense_last_layer():
    with pytest.raises(UserError, match="dense layer"):
        build_toy_federation(model=lambda: nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten()), defenses=STACK[:1]).train()


def test_stack_applies_in_order_and_preserves_buffers_and_sample_count():
    undefended, stacked = observe_update()[0], observe_update(*STACK)[0]
    torch.testing.assert_close(stacked.buffers, undefended.buffers, rtol=0, atol=0)
    assert stacked.samples == undefended.samples
    assert stacked.delta["4.weight"].count_nonzero() == 320
    assert observe_update(Sparsify(rate=0.9), Noise(sigma=0.1))[0].delta["4.weight"].count_nonzero() == 3200
