"""Linear Gaussian priors that are fitted to the public images: principal components, and DCT coefficients."""

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor, nn

from fedbench._internal.cache import load_or_compute
from fedbench.models.priors.base import Prior, PriorContext

SVD_OVERSAMPLING = 32


class PrincipalComponents(nn.Module):
    """Generates the `mean` image plus a combination of `axes`, weighted by the latents."""

    def __init__(self, mean: Tensor, axes: Tensor) -> None:
        super().__init__()
        self.mean, self.axes = nn.Buffer(mean), nn.Buffer(axes)

    def forward(self, latents: Tensor) -> Tensor:
        return self.mean + torch.tensordot(latents, self.axes, dims=1)


class Spectrum(nn.Module):
    """Generates images from their DCT. Each latent offsets one coefficient, in standard deviations from its mean.

    Args:
        color_basis: The matrix that maps decorrelated channels to image channels.
        mean: The mean coefficients, of shape (channels, height, width).
        kept: The flat indices of the coefficients that have a latent.
        spread: The standard deviations of those coefficients.
    """

    def __init__(self, color_basis: Tensor, mean: Tensor, kept: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.color_basis, self.mean, self.kept, self.spread = (
            nn.Buffer(part) for part in (color_basis, mean, kept, spread)
        )
        self.rows, self.columns = (nn.Buffer(_build_dct_matrix(size)) for size in mean.shape[1:])

    def forward(self, latents: Tensor) -> Tensor:
        coefficients = self.mean.flatten().expand(len(latents), -1).index_add(1, self.kept, latents * self.spread)
        planes = self.rows.T @ coefficients.unflatten(1, self.mean.shape) @ self.columns
        return torch.einsum("ck,nkhw->nchw", self.color_basis, planes)


def build_pca(context: PriorContext, component_count: int) -> Prior:
    """Fit up to `component_count` principal components to `context.public`, with torch's current random state."""
    images = context.public.images.cpu()

    def fit_components() -> dict[str, Tensor]:
        mean = images.mean(0)
        return {"mean": mean, "axes": compute_principal_components(images - mean, component_count)[1]}

    key = ["pca", component_count, torch.get_rng_state(), images]
    state = load_or_compute(context.cache / "priors", key, fit_components)
    return Prior(PrincipalComponents(**state), len(state["axes"]), context)


def build_dct(context: PriorContext, component_count: int) -> Prior:
    """Fit `component_count` DCT coefficients to `context.public`. A few dozen images suffice."""
    images = context.public.images.cpu()
    key = ["dct", component_count, images]
    state = load_or_compute(context.cache / "priors", key, lambda: fit_spectrum(images, component_count))
    return Prior(Spectrum(**state), len(state["kept"]), context)


def compute_principal_components(centered: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the unit-variance scores and the scaled axes of up to `count` components of the images `centered`."""
    rows = centered.flatten(1)
    count = min(count, max(len(rows) - 1, 1), rows.shape[1])
    left, values, right = torch.svd_lowrank(rows, q=min(count + SVD_OVERSAMPLING, *rows.shape), niter=3)
    scale = len(rows) ** 0.5
    axes = (right * values / scale).T[:count]
    return left[:, :count] * scale, axes.unflatten(1, centered.shape[1:])


def fit_spectrum(images: Tensor, count: int) -> dict[str, Tensor]:
    """Return the arguments of a `Spectrum` with the `count` coefficients that vary most over `images`."""
    channels, height, width = images.shape[1:]
    # With decorrelated channels, luminance gets more coefficients than chrominance, so samples have plausible colors.
    _, color_basis = torch.linalg.eigh(images.transpose(0, 1).flatten(1).cov().reshape(channels, channels))
    planes = torch.einsum("ck,nchw->nkhw", color_basis, images)
    coefficients = _build_dct_matrix(height) @ planes @ _build_dct_matrix(width).T
    std, mean = torch.std_mean(coefficients.flatten(1), dim=0, correction=0)
    std, kept = std.topk(min(count, len(std)))
    # With few images, the mean of any other coefficient is mostly sampling noise.
    mean = torch.zeros_like(mean).index_copy(0, kept, mean[kept]).view(channels, height, width)
    mean[:, 0, 0] = coefficients[:, :, 0, 0].mean(0)
    return {"color_basis": color_basis, "mean": mean, "kept": kept, "spread": std}


def _build_dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, whose rows are the basis functions."""
    return torch.tensor(dct(np.eye(size), axis=0, norm="ortho"), dtype=torch.float32)
