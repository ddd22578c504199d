"""Pretrained decoders from the Hugging Face hub, through diffusers."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from fedbench._internal.cache import load_or_compute
from fedbench._internal.progress import track_progress
from fedbench.errors import UserError, require_extra
from fedbench.models.model_files import record_snapshot
from fedbench.models.priors.base import TANH_RANGE, Prior, PriorContext, convert_images
from fedbench.models.priors.linear import Spectrum, fit_spectrum

with require_extra("hub", "A prior from the hub"):
    import diffusers
    from diffusers import AutoencoderKL, DDIMScheduler, UNet2DModel

LOAD_OPTIONS = {"use_safetensors": True, "low_cpu_mem_usage": False}  # the latter would need accelerate


class DdimSampler(nn.Module):
    """Deterministic DDIM sampling of `unet` under `scheduler`. The latents are the initial noise."""

    def __init__(self, unet: Any, scheduler: Any) -> None:
        super().__init__()
        self.unet, self.scheduler = unet, scheduler
        self.shape = (unet.config.in_channels, unet.config.sample_size, unet.config.sample_size)

    def forward(self, latents: Tensor) -> Tensor:
        images = latents.unflatten(1, self.shape)
        for timestep in self.scheduler.timesteps.tolist():
            images = self.scheduler.step(self.unet(images, timestep).sample, timestep, images).prev_sample
        return images


def build_sd_vae(context: PriorContext, model: str, size: int, components: int, max_images: int, chunk: int) -> Prior:
    """Load an autoencoder's decoder, and fit a `Spectrum` to its latent grid, which is large and far from normal.

    Args:
        context: Provides the public images, the device and the cache.
        model: The hub ID or directory of an `AutoencoderKL`.
        size: The side length at which images are encoded and decoded.
        components: The number of DCT coefficients of the latent grid to keep.
        max_images: The maximum number of public images to encode.
        chunk: The number of images to process at a timestep.
    """
    device, public = context.fabric.device, context.public.images
    vae = _load_network(AutoencoderKL, model).to(device)
    images = public[torch.randperm(len(public))[:max_images]]

    @torch.no_grad()
    def fit_latents() -> dict[str, Tensor]:
        pixels = 2 * convert_images(images.to(device), (vae.config.in_channels, size, size)) - 1
        grids = [vae.encode(batch).latent_dist.mean for batch in track_progress(pixels.split(chunk), "prior")]
        return fit_spectrum(torch.cat(grids).cpu(), components)

    config = {name: value for name, value in sorted(vae.config.items()) if not name.startswith("_")}
    model_key = [diffusers.__version__, config, *vae.state_dict().values()]
    key = ["sd_vae", size, components, chunk, device.type, images, model_key]
    state = load_or_compute(context.cache / "priors", key, fit_latents)
    generator = nn.Sequential(Spectrum(**state), vae.post_quant_conv or nn.Identity(), vae.decoder)
    return Prior(generator, len(state["kept"]), context, output_range=TANH_RANGE, chunk=chunk)


def build_ddpm(context: PriorContext, model: str, steps: int, chunk: int) -> Prior:
    """Load the diffusion `model`, a hub ID or a directory, to sample `chunk` images at a timestep in `steps` steps."""
    scheduler = _load_pretrained(DDIMScheduler, model)
    scheduler.set_timesteps(steps)
    generator = DdimSampler(_load_network(UNet2DModel, model), scheduler)
    return Prior(generator, torch.Size(generator.shape).numel(), context, output_range=TANH_RANGE, chunk=chunk)


def _load_network(model_class: Any, model: str) -> Any:
    network, loading_info = _load_pretrained(model_class, model, output_loading_info=True, **LOAD_OPTIONS)
    if missing_names := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"attack.prior.model={model} has no weights for {len(missing_names)} of its tensors, such as "
            f"{missing_names[0]}, which would be random."
        )
    if not Path(model).expanduser().is_dir() and isinstance(path := try_to_load_from_cache(model, "config.json"), str):
        record_snapshot(Path(path).parent)
    return network


def _load_pretrained(model_class: Any, model: str, **options: bool) -> Any:
    try:
        return model_class.from_pretrained(Path(model).expanduser().as_posix(), **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"attack.prior.model={model} should name a diffusers {model_class.__name__} on the hub or in a "
            f"directory: {error}"
        ) from error
