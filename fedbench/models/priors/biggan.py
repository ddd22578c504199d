"""GGL's prior for ImageNet: a pretrained class-conditional BigGAN-deep, from the user's directory."""

from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedbench.errors import UserError, require_extra
from fedbench.models.priors.base import TANH_RANGE, Prior, PriorContext

with require_extra("biggan", "prior=biggan"):
    from pytorch_pretrained_biggan import BigGAN, BigGANConfig

CONFIG_FILE, WEIGHTS_FILE = "config.json", "pytorch_model.bin"
URL_PREFIX = "https://s3.amazonaws.com/models.huggingface.co/biggan/biggan-deep-256-"
REMEDY = (
    f"Save {URL_PREFIX}{CONFIG_FILE} as {CONFIG_FILE} and {URL_PREFIX}{WEIGHTS_FILE} as {WEIGHTS_FILE} "
    "in one directory, and set attack.prior.path to it."
)


class TruncatedGenerator(nn.Module):
    """Calls `network` with `truncation` times tanh of the latents, and with one-hot labels."""

    def __init__(self, network: BigGAN, truncation: float) -> None:
        super().__init__()
        self.network, self.truncation = network, truncation

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        classes = one_hot(labels, self.network.config.num_classes).to(latents)
        return self.network(self.truncation * latents.tanh(), classes, self.truncation)


def build_biggan(context: PriorContext, path: str | None, truncation: float, chunk: int) -> Prior:
    """Load a BigGAN as a prior.

    Args:
        context: Provides the image shape and the class count.
        path: The directory with config.json and pytorch_model.bin.
        truncation: The factor that multiplies tanh of the latents.
        chunk: The number of images to generate at a time.
    """
    if path is None:
        raise UserError(f"prior=biggan needs pretrained weights. {REMEDY}")
    network = _load_network(Path(path).expanduser())
    if network.config.num_classes != context.classes:
        raise UserError(
            f"The BigGAN in {path} generates {network.config.num_classes} classes and the dataset has "
            f"{context.classes}. Use it with the data it was trained on (dataset=imagenet), or use prior=sd_vae."
        )
    generator, latent = TruncatedGenerator(network, truncation), network.config.z_dim
    return Prior(generator, latent, context, conditional=True, output_range=TANH_RANGE, chunk=chunk)


def _load_network(directory: Path) -> BigGAN:
    """The library's loader would download files, and would leave missing weights at random values."""
    try:
        network = BigGAN(BigGANConfig.from_json_file(directory / CONFIG_FILE))
        state = torch.load(directory / WEIGHTS_FILE, map_location="cpu", weights_only=True)
        missing, _ = network.load_state_dict(state, strict=False)
    except (OSError, EOFError, ValueError, TypeError, RuntimeError, UnpicklingError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{directory} holds no usable BigGAN ({type(error).__name__}: {reason}). {REMEDY}") from error
    if missing:
        raise UserError(f"{directory / WEIGHTS_FILE} lacks {len(missing)} tensors, such as {missing[0]}. {REMEDY}")
    return network
