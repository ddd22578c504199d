"""A Gaussian prior fitted to the public images: principal components, and a DCT spectrum for their residual."""

import math

import torch
from torch import Tensor

from fedbench.models.priors.linear import Spectrum, compute_principal_components, fit_spectrum

MAX_COMPONENTS = 256
IMAGES_PER_COMPONENT = 4
MIN_COEFFICIENT_STD = 0.012  # private images have detail that the public ones lack
PRECONDITIONER_POWER = 0.8
RANGE_PENALTY = 300.0  # the weight of the squared distance from [0, 1]


class GaussianImagePrior:
    """The distribution of an image's offset from the mean of the `public` images.

    Attributes:
        std: The standard deviation of each latent.
    """

    def __init__(self, public: Tensor) -> None:
        centered = public - public.mean(0)
        # The components overfit their training images, so the residual is measured on held-out ones.
        held_out, training = centered[::5], centered[torch.arange(len(public)) % 5 > 0]
        count = min(MAX_COMPONENTS, len(training) // IMAGES_PER_COMPONENT)
        axes = compute_principal_components(training, count)[1].flatten(1) if count else centered[:0].flatten(1)
        norms = axes.norm(dim=1).clamp_min(1e-6)
        self.axes = axes / norms[:, None]
        residual = held_out - (held_out.flatten(1) @ self.axes.T @ self.axes).view_as(held_out)
        spectrum = fit_spectrum(torch.cat([residual, -residual]).cpu(), math.prod(public.shape[1:]))
        self.std = torch.cat([norms, (spectrum["spread"].square() + MIN_COEFFICIENT_STD**2).sqrt().to(public)])
        self.spectrum = Spectrum(**spectrum | {"spread": torch.ones_like(spectrum["spread"])}).to(public.device)

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Return the image offset for each row of `latents`."""
        detail = self.spectrum(latents[:, len(self.axes) :])
        return detail + (latents[:, : len(self.axes)] @ self.axes).view_as(detail)


class ImageParameterization:
    """Candidate images, in coordinates in which Adam fits coarse features first.

    Args:
        prior: The distribution of each image's offset from its center.
        centers: The initial estimate of each image.

    Attributes:
        parameters: The tensor to optimize.
    """

    def __init__(self, prior: GaussianImagePrior, centers: Tensor) -> None:
        self.prior, self.centers = prior, centers
        self.preconditioner = prior.std**PRECONDITIONER_POWER
        # The noise breaks the symmetry between images with the same label.
        self.parameters = (0.01 * torch.randn(len(centers), len(prior.std))).to(centers).requires_grad_()

    def __call__(self) -> tuple[Tensor, Tensor]:
        """Return the images, in [0, 1], and their negative log-likelihood up to a constant."""
        latents = self.parameters * self.preconditioner
        unclamped = self.centers + self.prior.decode_latents(latents)
        excess = unclamped - unclamped.detach().clamp(0, 1)
        prior_loss = (latents / self.prior.std).square().sum() / 2 + RANGE_PENALTY * excess.square().sum()
        return unclamped - excess.detach(), prior_loss

    def get_images(self) -> Tensor:
        """Return the current images, detached."""
        return self()[0].detach().clamp(0, 1)
