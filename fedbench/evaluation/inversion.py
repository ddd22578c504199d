"""The evaluation of gradient inversion. Each update is one independent sample, since its images are correlated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median

import torch
from torch import Tensor

from fedbench.attacks.controls import sample_surrogate_images
from fedbench.attacks.findings import Inversions, Inverted
from fedbench.evaluation.evaluator import Evaluator
from fedbench.evaluation.image_matching import (
    ImagePairs,
    compute_batch_p_value,
    compute_label_overlap,
    compute_psnr_advantage,
    match_images,
)
from fedbench.evaluation.metric import Metric, estimate_mean, estimate_median, estimate_rate
from fedbench.evaluation.metric_specs import INVERSION_METRICS, SURROGATE_PREFIX
from fedbench.evaluation.perceptual import compute_lpips, compute_ssim
from fedbench.evaluation.residuals import find_unexplained_tensor
from fedbench.evaluation.scorecard import Gallery, GroundTruth, Originals, OutputSaver, Scorecard
from fedbench.evaluation.verdict import (
    FAILS_UNDEFENDED,
    MARGIN_DB,
    NOT_PROOF_OF_SAFETY,
    SIGNIFICANCE,
    Verdict,
    decide_negative_verdict,
    describe_failure,
)
from fedbench.tasks.classification import LabelledImages

GALLERY_SIZE = 64
CONTROL_CAPTION = "Control: the best estimate from the label alone"
MISMATCH_TOLERANCE = 0.1  # by which an update's mismatch may exceed twice that of its surrogate
# One update leaks if it reaches any of these advantages in dB with its p-value. Few decoys cannot give a small p-value.
LEAK_THRESHOLDS = ((2.0, 0.002), (6.0, SIGNIFICANCE), (12.0, 0.5))


@dataclass(frozen=True)
class _UpdateComparison:
    """One inverted update, compared with its originals."""

    update: Inverted
    labels: Tensor | None
    pairs: ImagePairs
    control_pairs: ImagePairs
    advantage: float
    p_value: float

    @property
    def is_leak(self) -> bool:
        return any(self.advantage >= decibels and self.p_value <= level for decibels, level in LEAK_THRESHOLDS)


class InversionEvaluator(Evaluator[Inversions]):
    """Compares reconstructions with the originals or, without those, repeats the attack on a surrogate update."""

    findings_type = Inversions
    metrics = INVERSION_METRICS

    def evaluate_findings(self, findings: Inversions, ground_truth: GroundTruth) -> Scorecard:
        updates, images = list(findings.updates.values()), _join_reconstructions(findings)
        first, comparisons = updates[0], _compare_updates(findings, ground_truth)
        if comparisons:
            card = _evaluate_with_originals(comparisons, findings, ground_truth)
        else:
            card = _evaluate_with_surrogate(first, findings, ground_truth)
        sentence = f"{card.sentence} The attack detected {first.defense}."
        if first.samples > len(first.data):
            sentence += f" It reconstructed only {len(first.data)} of an update's {first.samples} images."
        control_mismatch = fmean(update.control_mismatch for update in updates)
        mismatch = estimate_mean([update.mismatch for update in updates], control_mismatch)
        return replace(
            card,
            sentence=sentence,
            metrics=card.metrics | {"mismatch": mismatch},
            curves=first.curves,
            reconstructions=images,
            seconds={"an_image": sum(update.seconds for update in updates) / len(images)},
        )

    def save_unscored(self, findings: Inversions, save_output: OutputSaver) -> Inversions:
        images = _join_reconstructions(findings)
        save_output(Scorecard(None, "", arrays={"samples": images}, reconstructions=images))
        return findings


def _join_reconstructions(findings: Inversions) -> Tensor:
    return torch.cat([update.data.images for update in findings.updates.values()]).detach().cpu()


def _compare_update(update: Inverted, originals: Originals, ground_truth: GroundTruth) -> _UpdateComparison:
    real, images, control = originals.images.cpu(), update.data.images.cpu(), update.control.cpu()
    decoys, rng = ground_truth.population.public.images, ground_truth.streams.numpy("decoys")
    p_value = compute_batch_p_value(real, images, control, decoys, rng)
    pairs, control_pairs = match_images(real, images), match_images(real, control)
    return _UpdateComparison(
        update, originals.labels, pairs, control_pairs, compute_psnr_advantage(real, images, control), p_value
    )


def _compare_updates(findings: Inversions, ground_truth: GroundTruth) -> list[_UpdateComparison]:
    """Return an empty list unless the originals of every update are known."""
    comparisons = []
    for index, update in findings.updates.items():
        if (originals := ground_truth.originals(findings.round, index)) is None:
            return []
        comparisons.append(_compare_update(update, originals, ground_truth))
    return comparisons


def _compare_surrogate(update: Inverted, ground_truth: GroundTruth, *, is_defended: bool) -> _UpdateComparison | None:
    """Repeat the attack on test images, which no prior has seen. Fewer images than the update's would be too easy."""
    if not len(ground_truth.population.test) or update.samples > len(update.data):
        return None
    with ground_truth.streams.torch("twin"):
        data = sample_surrogate_images(update.data.labels.cpu(), ground_truth.population.test)
    return _compare_update(
        update.run_on_surrogate(data, is_defended), Originals(data.images, data.labels), ground_truth
    )


def _evaluate_with_originals(
    comparisons: list[_UpdateComparison], findings: Inversions, ground_truth: GroundTruth
) -> Scorecard:
    metrics = _compute_metrics(comparisons, findings, ground_truth.population.classes)
    private = torch.cat([item.pairs.originals for item in comparisons])
    samples = torch.cat([item.pairs.reconstructions for item in comparisons])
    control = torch.cat([item.control_pairs.reconstructions for item in comparisons])
    galleries = [
        Gallery("victim", "Original images", private[:GALLERY_SIZE], "private"),
        Gallery("samples", "Their reconstructions, in the same order", samples[:GALLERY_SIZE], "recovered"),
        Gallery("control", CONTROL_CAPTION, control[:GALLERY_SIZE], "control"),
    ]
    arrays = {"samples": samples, "control": control, "private": private, "is_victim": torch.ones(len(private)).bool()}
    return Scorecard(*_decide_verdict(metrics, comparisons, findings, ground_truth), metrics, galleries, arrays)


def _evaluate_with_surrogate(update: Inverted, findings: Inversions, ground_truth: GroundTruth) -> Scorecard:
    samples, control = update.data.images.cpu(), update.control.cpu()
    galleries = [
        Gallery("samples", "Reconstructions", samples, "recovered"),
        Gallery("control", CONTROL_CAPTION, control, "control"),
    ]
    arrays = {"samples": samples, "control": control, "private": samples[:0], "is_victim": torch.ones(0).bool()}
    surrogate = None if update.failed else _compare_surrogate(update, ground_truth, is_defended=True)
    if surrogate is None:
        requirement = (
            "a surrogate update needs test images in the dataset, and attack.max_images as large as the update"
        )
        sentence = f"The attack cannot be evaluated: {update.method if update.failed else requirement}."
        return Scorecard("inconclusive", f"{sentence} {NOT_PROOF_OF_SAFETY}", {}, galleries, arrays)

    metrics = _compute_metrics([surrogate], findings, ground_truth.population.classes)
    galleries += [
        Gallery("twin", "The public images of the surrogate update", surrogate.pairs.originals, "private"),
        Gallery("twin_samples", "Their reconstructions", surrogate.pairs.reconstructions, "recovered"),
    ]
    result = (
        f"a surrogate update, computed from public images, is reconstructed at {metrics['psnr'].value:.1f} dB "
        f"PSNR (control: {metrics['psnr'].control:.1f} dB)"
    )
    verdict: Verdict = "inconclusive"
    if not surrogate.is_leak:
        sentence = f"No leak was shown: {result}. {NOT_PROOF_OF_SAFETY}"
    elif update.mismatch > 2 * surrogate.update.mismatch + MISMATCH_TOLERANCE:
        cause = "its model, training settings or defense differ from those assumed"
        sentence = f"No leak was shown: {result}, but the real update is matched far worse, so {cause}."
    else:
        verdict, sentence = "leaks", f"The update leaks its images: {result}."
    return Scorecard(verdict, sentence, {SURROGATE_PREFIX + name: metrics[name] for name in metrics}, galleries, arrays)


def _compute_metrics(comparisons: list[_UpdateComparison], findings: Inversions, class_count: int) -> dict[str, Metric]:
    def compute_means(measure: Callable[[ImagePairs], Tensor | None], batches: list[ImagePairs]) -> list[float]:
        return [values.mean().item() for values in map(measure, batches) if values is not None]

    measures: dict[str, Callable[[ImagePairs], Tensor | None]] = {
        "psnr": ImagePairs.compute_psnr,
        "ssim": lambda pairs: compute_ssim(pairs.originals, pairs.reconstructions),
        # Its weights take half a gigabyte, so they are not downloaded for grayscale images.
        "lpips": lambda pairs: compute_lpips(pairs.originals, pairs.reconstructions, pairs.originals.shape[1] == 3),
        "mse": ImagePairs.compute_mse,
        "feature_mse": lambda pairs: (
            (findings.features(pairs.originals) - findings.features(pairs.reconstructions)) ** 2
        ),
    }
    metrics = {}
    for name, measure in measures.items():
        values = compute_means(measure, [item.pairs for item in comparisons])
        control = compute_means(measure, [item.control_pairs for item in comparisons])
        metrics[name] = estimate_mean(values, estimate_mean(control).value)
        if name == "psnr":
            metrics["psnr_median"] = estimate_median(values, estimate_median(control).value)
    metrics["psnr_advantage"] = estimate_mean([item.advantage for item in comparisons], 0.0)
    metrics["decoy_p_value"] = Metric(median(item.p_value for item in comparisons), n=len(comparisons), control=1.0)
    if labels := [(item.update.data.labels, item.labels) for item in comparisons if item.labels is not None]:
        overlaps, uniform_overlaps = zip(*(compute_label_overlap(*pair, class_count) for pair in labels), strict=True)
        metrics["label_accuracy"] = estimate_rate(fmean(overlaps), len(overlaps), fmean(uniform_overlaps))
    return metrics


def _decide_verdict(
    metrics: dict[str, Metric], comparisons: list[_UpdateComparison], findings: Inversions, ground_truth: GroundTruth
) -> tuple[Verdict, str]:
    psnr, advantage = metrics["psnr"], metrics["psnr_advantage"]
    if psnr.value is None or psnr.control is None:
        return "inconclusive", f"The PSNR cannot be computed. {NOT_PROOF_OF_SAFETY}"
    result = f"images are reconstructed at a PSNR of {psnr.value:.1f} dB (from the label alone: {psnr.control:.1f} dB)"
    leak_count = sum(item.is_leak for item in comparisons)
    if leak_count or (advantage.low or 0) > MARGIN_DB:
        return "leaks", f"The updates leak: {result}, and {leak_count} of {psnr.n} are individually significant."
    if failures := [item.update.method for item in comparisons if item.update.failed]:
        return "inconclusive", describe_failure(failures[0])
    return decide_negative_verdict(
        f"The attack did not significantly outperform its control: {result}.",
        ground_truth.scope,
        f"an advantage of {MARGIN_DB:g} dB",
        partial(_find_limitation, advantage, findings, ground_truth),
    )


def _find_limitation(advantage: Metric, findings: Inversions, ground_truth: GroundTruth) -> str | None:
    """Return why an attack that found no leak still excludes none, as a clause. The cheapest checks come first."""
    if advantage.high is None or advantage.high >= MARGIN_DB:
        return f"there are too few updates to bound the advantage below {MARGIN_DB:g} dB"
    updates = list(findings.updates.values())
    if truncated := next((update for update in updates if update.samples > len(update.data)), None):
        return f"attack.max_images is less than the {truncated.samples} images behind an update"
    for index in findings.updates:
        originals = ground_truth.originals(findings.round, index)
        if findings.get_case is None or originals is None or originals.labels is None:
            return "the estimated defense cannot be checked against the updates"
        if name := find_unexplained_tensor(
            findings.get_case(index), LabelledImages(originals.images, originals.labels)
        ):
            return f"the estimated defense does not explain {name} in update {index + 1}, so the attack did not adapt"
    surrogate = _compare_surrogate(updates[0], ground_truth, is_defended=False)
    if surrogate is None:
        return "the dataset has no test images on which to show that the attack works without a defense"
    if not surrogate.is_leak:
        return FAILS_UNDEFENDED
    if findings.rerun_with_full_budget is None:
        return None
    comparisons = _compare_updates(findings.rerun_with_full_budget(), ground_truth)
    advantages = [item.advantage for item in comparisons]
    upper_bound = estimate_mean(advantages).high
    if (
        upper_bound is None
        or upper_bound >= MARGIN_DB
        or any(item.is_leak or item.update.failed for item in comparisons)
    ):
        return (
            f"attack.steps is too low: with its full budget, the attack gains up to {max(advantages):.1f} dB on an "
            "update and does not stay under the margin"
        )
    return None
