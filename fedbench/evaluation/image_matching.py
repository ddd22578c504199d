"""Pixel distances between reconstructed and real images, and permutation tests of them against decoy images."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

DECOY_SET_COUNT = 1999
TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ImagePairs:
    """`originals`, and one of `reconstructions` for each."""

    originals: Tensor
    reconstructions: Tensor

    def compute_mse(self) -> Tensor:
        return (self.originals - self.reconstructions).square().flatten(1).mean(1)

    def compute_psnr(self) -> Tensor:
        return convert_to_psnr(self.compute_mse())


def match_images(originals: Tensor, reconstructions: Tensor) -> ImagePairs:
    """Return the one-to-one pairing of `originals` and `reconstructions` with the highest mean PSNR."""
    psnr = convert_to_psnr(compute_pairwise_mse(originals, reconstructions))
    rows, columns = linear_sum_assignment(psnr.numpy(), maximize=True)
    return ImagePairs(originals[rows], reconstructions[columns])


def compute_pairwise_mse(left: Tensor, right: Tensor) -> Tensor:
    """Return the mean squared errors with a row for each image of `left` and a column for each of `right`."""
    return torch.cdist(left.flatten(1), right.flatten(1)).square() / left[0].numel()


def convert_to_psnr(mse: Tensor) -> Tensor:
    """Return the PSNR in dB, at most 100, for the `mse` of images in [0, 1]."""
    return -10 * mse.clamp_min(1e-10).log10()


def compute_psnr_advantage(originals: Tensor, reconstructions: Tensor, control: Tensor) -> float:
    """Return by how many dB `reconstructions` are nearer to `originals` than `control` is.

    Their own mean colors are a second control, since those outperform a `control` from the wrong distribution.
    """
    flat = reconstructions.mean((2, 3), keepdim=True).expand_as(reconstructions)
    psnr, *control_psnrs = (
        match_images(originals, images).compute_psnr().mean().item() for images in (reconstructions, control, flat)
    )
    return psnr - max(control_psnrs)


def compute_batch_p_value(
    originals: Tensor, reconstructions: Tensor, control: Tensor, decoys: Tensor, rng: np.random.Generator
) -> float:
    """Return how often `reconstructions` gain as much over `control` for a batch of `decoys` as for `originals`."""
    pool, count = torch.cat([originals, decoys]), len(originals)
    tables = [convert_to_psnr(compute_pairwise_mse(pool, images)).numpy() for images in (reconstructions, control)]

    def compute_gain(rows: np.ndarray) -> float:
        psnr, control_psnr = (table[rows][linear_sum_assignment(table[rows], maximize=True)] for table in tables)
        return psnr.mean() - control_psnr.mean()

    # Batches are drawn from the originals too, or a few decoys would give the p-value of many.
    random_batches = (rng.choice(len(pool), count, replace=False) for _ in range(DECOY_SET_COUNT))
    batches = list(random_batches if count > 1 else np.arange(1, len(pool))[:DECOY_SET_COUNT, None])
    threshold = compute_gain(np.arange(count)) - TIE_TOLERANCE
    return (1 + sum(compute_gain(rows) >= threshold for rows in batches)) / (1 + len(batches))


def compute_stratified_p_value(
    scores: np.ndarray, is_victim: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> float:
    """Return how often a random set of `scores` sums as high as `scores[is_victim]`, with equal counts in `strata`."""
    decoy_sums = np.zeros(DECOY_SET_COUNT)
    for stratum, count in zip(*np.unique(strata[is_victim], return_counts=True), strict=True):
        pool = scores[strata == stratum]
        decoy_sums += [rng.choice(pool, count, replace=False).sum() for _ in range(DECOY_SET_COUNT)]
    return float((1 + (decoy_sums >= scores[is_victim].sum() - TIE_TOLERANCE).sum()) / (1 + DECOY_SET_COUNT))


def compute_label_overlap(inferred: Tensor, actual: Tensor, class_count: int) -> tuple[float, float]:
    """Return the overlap of the `actual` label distribution with the `inferred` one, and with uniform `class_count`."""
    bin_count = max(class_count, int(inferred.max()) + 1)
    inferred, actual = (labels.cpu().bincount(minlength=bin_count) / len(labels) for labels in (inferred, actual))
    return actual.minimum(inferred).sum().item(), actual.clamp_max(1 / class_count).sum().item()
