from dataclasses import replace

import pytest
import torch

from fedbench._internal.cache import compute_code_digest
from fedbench.errors import UserError
from fedbench.models.priors import dcgan
from fedbench.tasks.classification import LabelledImages

TINY = {"width": 4, "latent": 8, "batch_size": 8, "max_steps": 2}


@pytest.fixture
def steps(monkeypatch):
    """The numbers of the training steps indices."""
    indices, step = [], dcgan.DcganTrainer._run_step
    monkeypatch.setattr(
        dcgan.DcganTrainer, "_run_step", lambda self: (indices.append(self.completed_steps), step(self))
    )
    return indices


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("dcgan", (1, 28, 28)),
        ("dcgan", (3, 224, 224)),
        ("conditional_dcgan", (3, 64, 64)),
        ("conditional_dcgan", (1, 20, 13)),
        ("dcgan_paper", (3, 32, 32)),
        ("wgan", (3, 64, 64)),
        ("wgan", (1, 20, 13)),
    ],
)
def test_presets_generate_images_of_the_public_shape(name, shape, load_settings, build_context, build_checked_prior):
    build_checked_prior(load_settings(name, **TINY), build_context(shape, count=6))


def test_training_learns_the_classes(load_settings, build_context):
    prior = load_settings("conditional_dcgan", **TINY | {"max_steps": 60, "lr": 0.01})(build_context())
    dark, bright = (prior(torch.randn(50, 8), torch.full([50], label)).mean() for label in (0, 1))
    assert dark < 0.4 and bright > 0.6


def test_residual_generator_starts_from_the_class_means(load_settings, build_context):
    context = build_context()
    prior = load_settings("wgan", **TINY | {"conditional": True, "generator_lr": 1e-9})(context)
    expected = torch.stack([context.public.images[context.public.labels == label].mean(0) for label in (0, 1)])
    torch.testing.assert_close(prior(torch.zeros(2, 8), torch.arange(2)), expected)


def test_adversarial_training_learns_what_a_gaussian_cannot(load_settings, build_context):
    labels = torch.arange(24) % 2
    images = (0.25 + 0.5 * labels).view(-1, 1, 1, 1).expand(-1, 1, 8, 8)  # flat images of two gray levels
    context = replace(build_context(), public=LabelledImages(images, labels))

    def measure_distance_to_modes(**changes):
        prior = load_settings("wgan", **TINY | changes)(context)
        samples = prior(torch.randn(500, 8, generator=torch.Generator().manual_seed(0)), torch.zeros(500).long())
        return ((samples.mean((1, 2, 3)) - 0.5).abs() - 0.25).abs().mean()

    trained = measure_distance_to_modes(max_steps=200, lr=0.01, generator_lr=0.005, batch_size=32, epochs=1000)
    assert trained < 0.7 * measure_distance_to_modes(max_steps=1)


@pytest.mark.parametrize("name", ["conditional_dcgan", "wgan"])
def test_resumed_training_matches_uninterrupted_training(name, load_settings, build_context, steps, monkeypatch):
    monkeypatch.setattr(dcgan, "CHECKPOINT_INTERVAL", 2)
    settings, context = load_settings(name, **TINY | {"max_steps": 6}), build_context()

    def interrupted(items, label):
        yield from items[:3]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dcgan, "track_progress", interrupted)
        settings(context)
    resumed = settings(context)
    assert steps == [0, 1, 2, 2, 3, 4, 5]
    assert not list(context.cache.rglob("*.checkpoint"))
    torch.testing.assert_close(
        resumed.state_dict(), settings(build_context(cache="other")).state_dict(), rtol=0, atol=0
    )


def test_cache_is_invalidated_only_by_settings_or_data(load_settings, build_context, steps):
    settings, context = load_settings("conditional_dcgan", **TINY | {"max_steps": 1}), build_context()
    with torch.no_grad():
        settings(context)
    settings(context)
    assert len(steps) == 1
    settings.model_copy(update={"seed": 1})(context)
    settings(build_context(seed=1))
    settings(replace(context, public=replace(context.public, labels=1 - context.public.labels)))
    assert len(steps) == 4


@pytest.mark.parametrize("pattern", dcgan.TRAINING_SOURCES)
def test_each_training_source_exists_and_is_hashed(pattern):
    assert compute_code_digest((pattern,)) != compute_code_digest(())


def test_epochs_limit_the_step_count(load_settings, build_context, steps):
    load_settings("dcgan", **TINY | {"max_steps": 100, "epochs": 2, "critic_steps": 2})(build_context(count=24))
    assert len(steps) == 3


def test_diverged_training_is_not_cached(load_settings, build_context):
    context = build_context()
    with pytest.raises(UserError, match="diverged"):
        load_settings("dcgan", **TINY | {"lr": 1e20})(context)
    assert not list(context.cache.rglob("*.safetensors"))
