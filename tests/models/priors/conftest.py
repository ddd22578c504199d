import hydra
import pytest
import torch
from lightning import Fabric

from fedbench.config import CONFIG_PACKAGE, resolve_config
from fedbench.models.priors.base import PriorContext
from fedbench.tasks.classification import LabelledImages


@pytest.fixture(scope="session")
def load_settings():
    """The settings of one YAML file of the group, with changes."""

    def compose_settings(name, **changes):
        with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
            node = resolve_config(hydra.compose(overrides=[f"+prior={name}"]))["attack"]["prior"]
        return hydra.utils.get_class(node.pop("_target_"))(**node | changes)

    return compose_settings


@pytest.fixture
def build_context(tmp_path):
    """Build a context of smooth random images whose brightness increases with their label."""

    def build_random_context(shape=(3, 8, 8), count=24, classes=2, seed=0, cache="cache"):
        coarse = torch.rand(count, shape[0], 2, 2, generator=torch.Generator().manual_seed(seed))
        labels = torch.arange(count) % classes
        images = (
            torch.nn.functional.interpolate(coarse, shape[1:], mode="bilinear") + labels.view(-1, 1, 1, 1)
        ) / classes
        return PriorContext(LabelledImages(images, labels), classes, tmp_path / cache, Fabric(accelerator="cpu"))

    return build_random_context


@pytest.fixture(scope="session")
def build_checked_prior():
    """Build a prior, and assert all that attacks rely on."""

    def build_prior(settings, context):
        before = torch.get_rng_state()
        prior = settings(context)
        assert torch.equal(before, torch.get_rng_state())
        assert not any(module.training for module in prior.modules())
        assert not any(value.requires_grad for value in prior.parameters())
        latents = torch.randn(3, prior.latent, generator=torch.Generator().manual_seed(0)).requires_grad_()
        labels = torch.tensor([0, 1, 1])
        images = prior(latents, labels)
        assert images.shape == (3, *context.public.images.shape[1:])
        assert 0 <= images.min() <= images.max() <= 1
        (gradients,) = torch.autograd.grad(images.sum(), latents)
        assert gradients.isfinite().all() and gradients.any()
        torch.testing.assert_close(prior(latents[2:], labels[2:]), images[2:], rtol=0, atol=1e-3)
        return prior

    return build_prior
