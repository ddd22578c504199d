"""Inferring an update's labels, and the logit errors: the gradient of each image's loss at the logits."""

import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn.functional import one_hot

from fedbench.attacks.inversion.case import Case
from fedbench.attacks.label_inference import apportion_labels
from fedbench.gradients.inner_products import EPSILON
from fedbench.gradients.replay import replay_training
from fedbench.tasks.classification import LabelledImages

MIN_BIAS_TO_NOISE = 30  # a bias gradient is reliable if it exceeds this many standard deviations of the noise
MAX_PREDICTION_STD = 0.1  # up to this, a model's predictions count as independent of the image
MAX_REPLAYED_STEPS = 200  # the budget for refining the label counts


def infer_labels(case: Case) -> Tensor:
    """Return the estimated label of each of the `case.count` images, with repeats, sorted by class."""
    if not case.has_class_head:
        return _fit_labels_without_head(case)
    errors = _estimate_mean_errors(case)
    if case.count == 1:
        return errors.argmin()[None]
    # A significantly negative error proves that a class is present, however confident the model is.
    lowest = errors.topk(min(case.count, len(errors)), largest=False).indices
    present = lowest[errors[lowest] < -4 * case.defense.noise_std]
    counts = case.count * (case.mean_prediction - errors)
    counts[present] -= 1
    labels = torch.cat([present, apportion_labels(counts.clamp_min(1e-6), case.count - len(present))])
    return (_refine_labels(case, labels, len(present)) if case.step_count > 1 else labels).sort().values


def infer_labels_by_row_sum(case: Case) -> Tensor:
    """Apply iDLG's rule, the head's row with the smallest sum, if `case` has one image. Otherwise `infer_labels`."""
    if case.count > 1 or not case.has_class_head:
        return infer_labels(case)
    return _sum_rows(case.gradient[case.head_name]).argmin()[None]


def get_exact_errors(case: Case) -> Tensor | None:
    """Return the logit errors if `case` has one image and a reliable head bias gradient, which equals them."""
    return _get_reliable_bias(case) if case.count == 1 else None


def estimate_error_scale(case: Case, labels: Tensor) -> float | None:
    """Return the magnitude of an image's logit errors given `labels`, or None if it cannot be predicted.

    It can be if the model's predictions barely depend on the image and no defense scaled the update. The biases
    show it poorly for a batch, because the errors of different classes cancel in them.
    """
    if case.count == 1 or case.step_count > 1 or case.defense.maybe_scaled or case.prediction_std > MAX_PREDICTION_STD:
        return None
    return (1 - case.mean_prediction[labels]).mean().item() / case.count


class LogitErrors:
    """Logit errors as free parameters, because a trained model's errors are too sensitive to the candidate image.

    Args:
        case: The update to invert.
        labels: The label of each image.
    """

    def __init__(self, case: Case, labels: Tensor) -> None:
        prediction, exact = case.mean_prediction, get_exact_errors(case)
        self.targets = one_hot(labels, len(prediction)).to(prediction)
        initial = prediction if exact is None else exact
        self.other_class_logits = initial.clamp_min(1e-30).log().repeat(len(labels), 1).requires_grad_()
        self.log_magnitudes = prediction.new_zeros(len(labels), 1, requires_grad=True)
        self.scale = 1 / len(labels)

    def get_parameters(self) -> list[Tensor]:
        """Return the tensors to optimize."""
        return [self.other_class_logits, self.log_magnitudes]

    def compute_loss(self, logits: Tensor) -> Tensor:
        """Return a scalar whose gradient with respect to `logits` is these errors."""
        errors = self.other_class_logits.masked_fill(self.targets > 0, -torch.inf).softmax(1) - self.targets
        return (logits * errors * (self.scale * (self.log_magnitudes - self.log_magnitudes.mean()).exp())).sum()


def _get_reliable_bias(case: Case) -> Tensor | None:
    bias, defense = case.head_bias, case.defense
    if bias is None or defense.is_sparsified:
        return None
    return bias if bias.abs().max() > MIN_BIAS_TO_NOISE * defense.noise_std else None


def _estimate_mean_errors(case: Case) -> Tensor:
    """Return the mean prediction minus the class frequencies: the bias gradient, or an estimate from the weight's."""
    if (bias := _get_reliable_bias(case)) is not None:
        return bias
    rows, bias, features = case.gradient[case.head_name].flatten(1), case.head_bias, case.probe_features.mean(0)
    if len(features) != rows.shape[1]:  # a convolution, some of whose taps read only padding
        return rows.sum(1) / features.sum()
    features = features.where(rows.any(0), 0)
    return (rows @ features + (0 if bias is None else bias)) / (features @ features + (bias is not None) + EPSILON)


def _fit_labels_without_head(case: Case) -> Tensor:
    """Fit the last sent layer's update as a nonnegative combination of each class's update on the probes."""
    single_step = case.recipe.model_copy(update={"local_epochs": 1, "batch_size": None})

    def compute_row_sums(label: int) -> Tensor:
        data = LabelledImages(case.probes, torch.full([len(case.probes)], label, device=case.probes.device))
        return _sum_rows(replay_training(case.global_model, single_step, data)[case.head_name].detach())

    basis = torch.stack([compute_row_sums(label) for label in range(len(case.mean_prediction))], dim=1)
    target = _sum_rows(case.gradient[case.head_name])
    basis = basis * (target != 0)[:, None]  # a unit that the client's images left inactive is uninformative
    shares, _ = nnls(basis.double().cpu(), target.double().cpu())
    return apportion_labels(case.mean_prediction.new_tensor(shares).clamp_min(EPSILON), case.count)


def _refine_labels(case: Case, labels: Tensor, fixed_count: int) -> Tensor:
    """Correct for drift over local steps by a greedy search on the probes. The first `fixed_count` labels are kept."""

    def compute_distance(labels: Tensor) -> float:
        images = case.probes[torch.arange(len(labels)) % len(case.probes)]
        head = case.replay_training(LabelledImages(images, labels))[case.head_name]
        return _sum_rows(head - case.gradient[case.head_name]).norm().nan_to_num(torch.inf).item()

    best_distance, budget = compute_distance(labels), MAX_REPLAYED_STEPS // case.step_count
    while True:
        uncertain = {label: index for index, label in enumerate(labels.tolist()) if index >= fixed_count}
        changes = [(index, new) for old, index in uncertain.items() for new in set(labels.tolist()) - {old}]
        candidates = [labels.index_fill(0, labels.new_tensor(index), new) for index, new in changes[:budget]]
        distances, budget = list(map(compute_distance, candidates)), budget - len(candidates)
        if not candidates or min(distances) >= best_distance:
            return labels
        best_distance = min(distances)
        labels = candidates[distances.index(best_distance)]


def _sum_rows(weight: Tensor) -> Tensor:
    return weight.flatten(1).sum(1)
