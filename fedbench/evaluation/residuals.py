"""Whether the defense that an attack estimated, applied to the true gradient, explains the observed update."""

import math

from torch import Tensor

from fedbench.attacks.inversion.case import Case
from fedbench.gradients.replay import replay_training
from fedbench.tasks.classification import LabelledImages

MAX_UNEXPLAINED_FRACTION = 0.25  # of a tensor's energy, for rounding and for what a replay of local training misses
MAX_VARIANCE_RATIO = 2.0  # between the residual and the estimated noise, in either direction, beyond sampling error
GAUSSIAN_ABSOLUTE_MEAN = math.sqrt(2 / math.pi)  # in standard deviations
ABSOLUTE_MEAN_TOLERANCE = 0.1
STANDARD_ERROR_COUNT = 4


def find_unexplained_tensor(case: Case, originals: LabelledImages) -> str | None:
    """Return a weight's name if its update is not the true gradient scaled, masked and noised by `case.defense`.

    Args:
        case: The observed update, with its estimated defense.
        originals: All the images behind the update, in the order of the first local epoch.
    """
    true_gradient = replay_training(case.global_model, case.recipe, originals.to(case.knowledge.fabric.device))
    masks = case.defense.get_masks(case.gradient)
    noise_sample_count = case.gradient[case.head_name][0].numel()
    for name, observed in case.gradient.items():
        if observed.ndim < 2:
            continue
        selection = masks.get(name, ...)
        observed, expected = (values[selection].flatten().double() for values in (observed, true_gradient[name]))
        scale = (observed @ expected / (expected @ expected)).nan_to_num(0.0).clamp_min(0)
        residual = observed - scale * expected
        is_small = residual.square().sum() <= MAX_UNEXPLAINED_FRACTION * observed.square().sum()
        if not (is_small or _is_gaussian_noise(residual, case.defense.noise_std, noise_sample_count)):
            return name
    return None


def _is_gaussian_noise(residual: Tensor, deviation: float, noise_sample_count: int) -> bool:
    """Whether `residual` has the size and shape of noise whose `deviation` was estimated from that many values."""
    if not deviation > 0:
        return False
    residual_deviation, count = residual.square().mean().sqrt().item(), len(residual)
    log_variance_error = STANDARD_ERROR_COUNT * math.sqrt(2 / count + 2 / noise_sample_count)
    has_size = 2 * abs(math.log(residual_deviation / deviation)) <= math.log(MAX_VARIANCE_RATIO) + log_variance_error
    # A gradient that was only permuted or had its signs changed keeps its heavy tails.
    absolute_mean = residual.abs().mean().item() / residual_deviation
    return has_size and abs(absolute_mean - GAUSSIAN_ABSOLUTE_MEAN) <= ABSOLUTE_MEAN_TOLERANCE + count**-0.5
