"""Perceptual image similarity. Both metrics take two batches of N x C x H x W images in [0, 1]."""

import logging
from functools import cache
from importlib.resources import files

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchmetrics.functional.image import structural_similarity_index_measure
from torchmetrics.functional.image.lpips import _LPIPS

log = logging.getLogger(__name__)

BACKBONE, WEIGHTS = "timm/vgg16.tv_in1k", "model.safetensors"  # torchvision's VGG-16, which LPIPS was fitted on
HEADS = "functional/image/lpips_models/vgg.pth"
MIN_SIDE = 16  # VGG halves an image four times
SSIM_MIN_SIDE = 6  # its window of 11 pixels needs 5 reflected pixels at each edge
CHUNK_SIZE = 8


@torch.no_grad()
def compute_ssim(left: Tensor, right: Tensor) -> Tensor | None:
    """Return the SSIM of each pair of `left` and `right`, or None if a side is shorter than `SSIM_MIN_SIDE`."""
    if min(left.shape[2:]) < SSIM_MIN_SIDE:
        return None
    scores = structural_similarity_index_measure(left, right, data_range=1.0, reduction="none")
    assert isinstance(scores, Tensor)
    return scores


@torch.no_grad()
def compute_lpips(left: Tensor, right: Tensor, download: bool = False) -> Tensor | None:
    """Return the LPIPS distance of each pair of `left` and `right`.

    It is None for images that are neither grayscale nor RGB, and if VGG's weights are not on disk and `download` is
    false or fails.
    """
    if left.shape[1] not in (1, 3):
        return None
    weights = _find_weights(download)
    if weights is None:
        return None
    network = _load_network(weights).to(left.device)
    pairs = zip(left.split(CHUNK_SIZE), right.split(CHUNK_SIZE), strict=True)
    return torch.cat([network(*map(_resize_for_vgg, pair), normalize=True).flatten() for pair in pairs])


def _resize_for_vgg(images: Tensor) -> Tensor:
    size = [max(side, MIN_SIDE) for side in images.shape[2:]]
    return interpolate(images, size, mode="bilinear").expand(-1, 3, -1, -1)


@cache
def _find_weights(download: bool) -> str | None:
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        # The downloader goes online even when told to use local files only.
        if isinstance(path := try_to_load_from_cache(BACKBONE, WEIGHTS), str):
            return path
        if not download:
            raise FileNotFoundError(WEIGHTS)
        return hf_hub_download(BACKBONE, WEIGHTS)
    except Exception as error:  # a failed download raises many types, and must not fail a finished run
        command = f"hf download {BACKBONE} {WEIGHTS}"
        log.info("LPIPS is not computed (%s). To get its weights, run: %s", type(error).__name__, command)
        return None


@cache
def _load_network(weights: str) -> nn.Module:
    # torchmetrics ships the linear heads, but its public classes always download the backbone themselves.
    with torch.random.fork_rng(devices=[]):
        network = _LPIPS(pretrained=False, net="vgg", pnet_rand=True)
    # They are part of that package, in a format too old for torch's restricted reader.
    with (files("torchmetrics") / HEADS).open("rb") as heads:
        network.load_state_dict(torch.load(heads, "cpu", weights_only=False), strict=False)
    with safe_open(weights, "pt") as file:
        # Its "slice2.5.weight" is torchvision's "features.5.weight".
        names = {name: f"features.{name.partition('.')[2]}" for name in network.net.state_dict()}
        network.net.load_state_dict({name: file.get_tensor(key) for name, key in names.items()})
    return network
