"""A user's generator as a prior."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedbench._internal.plugins import load_function
from fedbench.errors import UserError
from fedbench.models.priors.base import Prior, PriorContext

PROBE_BATCH_SIZE = 4
MAX_OVERSHOOT = 0.25  # as a fraction of output_range: a decoder without a final tanh overshoots, and is clamped


def build_custom(
    context: PriorContext, factory: str | None, latent: int, conditional: bool, output_range: Sequence[float]
) -> Prior:
    """Build and validate the generator of `factory`, a function's name. The other arguments are those of `Prior`."""
    if not factory:
        raise UserError("prior=custom needs attack.prior.factory=file.py:function or package.module:function.")
    setting = f"attack.prior.factory={factory}"
    function = load_function(factory, "attack.prior.factory")
    try:
        generator = function()
    except Exception as error:
        raise UserError(f"{setting} failed when called with no arguments: {error!r}") from error
    if not isinstance(generator, nn.Module):
        raise UserError(f"{setting} should return a torch.nn.Module, not {type(generator).__name__}.")
    prior = Prior(generator, latent, context, conditional=conditional, output_range=output_range)
    _validate_generator(prior.to(context.fabric.device).eval(), context, setting)
    return prior


@torch.no_grad()
def _validate_generator(prior: Prior, context: PriorContext, setting: str) -> None:
    """Report a mismatch with the settings before the latent search starts."""
    latents = torch.randn(PROBE_BATCH_SIZE, prior.latent, device=context.fabric.device)
    labels = torch.linspace(0, context.classes - 1, PROBE_BATCH_SIZE, device=latents.device).long()
    try:
        images = prior.call_generator(latents, labels)
    except Exception as error:
        label_description = f"N labels below {context.classes}" if prior.conditional else "no labels"
        raise UserError(
            f"The generator of {setting} failed on N x {prior.latent} latents and {label_description}: {error!r}. "
            "Check attack.prior.latent and attack.prior.conditional."
        ) from error
    if not isinstance(images, Tensor):
        raise UserError(f"The generator of {setting} should return a tensor, not {type(images).__name__}.")
    if images.ndim != 4 or len(images) != PROBE_BATCH_SIZE or images.shape[1] not in (1, 3):
        raise UserError(
            f"The generator of {setting} should return N x C x H x W images with 1 or 3 channels, "
            f"but for N = {PROBE_BATCH_SIZE} returned {list(images.shape)}."
        )
    tolerance = MAX_OVERSHOOT * (prior.white - prior.black)
    if not prior.black - tolerance <= images.min() <= images.max() <= prior.white + tolerance:
        raise UserError(
            f"The generator of {setting} returned values from {images.min():.3g} to {images.max():.3g}, "
            f"but attack.prior.output_range is [{prior.black:g},{prior.white:g}]."
        )
