"""The evaluation of generated images against the clients' real ones."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedbench.attacks.findings import Reconstruction
from fedbench.attacks.scope import Scope
from fedbench.data.population import Population, Trait
from fedbench.evaluation.classifiers import (
    compute_inception_score,
    detect_trait,
    train_label_classifier,
    train_trait_classifier,
)
from fedbench.evaluation.evaluator import Evaluator
from fedbench.evaluation.image_matching import (
    compute_label_overlap,
    compute_pairwise_mse,
    compute_stratified_p_value,
    convert_to_psnr,
)
from fedbench.evaluation.metric import Metric, estimate_rate
from fedbench.evaluation.metric_specs import RECONSTRUCTION_METRICS
from fedbench.evaluation.scorecard import Gallery, GroundTruth, OutputSaver, Scorecard
from fedbench.evaluation.verdict import (
    MARGIN,
    MARGIN_DB,
    SIGNIFICANCE,
    Verdict,
    compute_advantage,
    describe_failure,
    describe_limitation,
)
from fedbench.tasks.classification import LabelledImages

GALLERY_SIZE = 36
CHUNK_SIZE = 1024


class PrivateImages:
    """The images of all clients of `population`, with which generated images are compared."""

    def __init__(self, population: Population) -> None:
        self.population = population
        self.data = LabelledImages.join(population.clients)
        self.client_sizes = torch.tensor([len(client) for client in population.clients])
        self.owners = torch.repeat_interleave(self.client_sizes)
        self.is_victim = self.owners == population.victim
        self.real = LabelledImages.join([self.data, population.public])
        self.identities = self.real.labels if population.classes_are_people else torch.arange(len(self.real))

    def compare(self, samples: Tensor) -> dict[str, float]:
        """Return the nearest-neighbor metrics of `samples`, by name."""
        errors = compute_pairwise_mse(samples, self.data.images)
        sample_errors, nearest = errors.min(1)
        is_covered = torch.zeros_like(self.is_victim).index_fill(0, nearest, True)
        # An image is recovered if a sample has half the error of any real image of another identity.
        impostor_errors = torch.cat([self._compute_impostor_errors(chunk) for chunk in nearest.split(CHUNK_SIZE)])
        recovered = nearest[sample_errors < impostor_errors / 2].unique()
        exposure = self.owners[recovered].bincount(minlength=len(self.client_sizes)) / self.client_sizes
        return {
            "victim_rate": _compute_mean(self.is_victim[nearest]),
            "coverage": _compute_mean(is_covered[self.is_victim]),
            "psnr": convert_to_psnr(errors[:, self.is_victim].amin(0)).mean().item(),
            "victim_exposed": exposure[self.population.victim].item(),
            "exposed": _compute_mean(exposure),
        }

    def compute_p_value(self, samples: Tensor, ground_truth: GroundTruth) -> float:
        """Return how often decoy images, drawn with the streams of `ground_truth`, are as near to `samples`."""
        population = self.population
        # Test images are decoys too, unless they show the clients' own people.
        pool = self.data if population.classes_are_people else LabelledImages.join([self.data, population.test])
        psnr = convert_to_psnr(compute_pairwise_mse(samples, pool.images).amin(0)).double()
        is_victim, strata = pad(self.is_victim, (0, len(pool) - len(self.data))), pool.labels
        if population.classes_are_people:  # a client's photos of one person are one independent sample
            groups, group_indices = (self.owners * population.classes + pool.labels).unique(return_inverse=True)
            psnr = group_indices.bincount(psnr) / group_indices.bincount()
            is_victim, strata = groups // population.classes == population.victim, torch.zeros_like(groups)
        rng = ground_truth.streams.numpy("decoys")
        return compute_stratified_p_value(psnr.numpy(), is_victim.numpy(), strata.numpy(), rng)

    def _compute_impostor_errors(self, indices: Tensor) -> Tensor:
        errors = compute_pairwise_mse(self.data.images[indices], self.real.images)
        return errors.masked_fill(self.identities[indices, None] == self.identities, torch.inf).amin(1)


class ReconstructionEvaluator(Evaluator[Reconstruction]):
    """Measures whether generated images resemble the victim's more than those of the control do."""

    findings_type = Reconstruction
    metrics = RECONSTRUCTION_METRICS

    def evaluate_findings(self, findings: Reconstruction, ground_truth: GroundTruth) -> Scorecard:
        samples, control = findings.samples.cpu(), findings.control.cpu()
        if not (samples.isfinite().all() and control.isfinite().all()):
            return Scorecard("inconclusive", describe_failure("its generator diverged"))
        if not (len(samples) and len(control)):
            return Scorecard("inconclusive", describe_failure("it returned no images"))
        population, private = ground_truth.population, PrivateImages(ground_truth.population)
        trait, victim = population.trait, population.clients[population.victim]

        metrics = _compute_trait_metrics(trait, samples, control, ground_truth) if trait else {}
        values, controls = private.compare(samples), private.compare(control)
        metrics |= {name: Metric(value, control=controls[name]) for name, value in values.items()}
        metrics["exposed"] = estimate_rate(values["exposed"], len(population.clients), controls["exposed"])
        p_value, control_p_value = (private.compute_p_value(images, ground_truth) for images in (samples, control))
        metrics["decoy_p_value"] = Metric(p_value, control=control_p_value)
        score_images = partial(compute_inception_score, train_label_classifier(ground_truth))
        metrics["inception_score"] = Metric(score_images(samples), control=score_images(control))
        metrics["inception_score_real"] = Metric(score_images(victim.images), control=1.0)
        if findings.labels is not None and len(findings.labels):
            overlap, uniform_overlap = compute_label_overlap(findings.labels, victim.labels, population.classes)
            metrics["label_accuracy"] = Metric(overlap, control=uniform_overlap)

        galleries = [Gallery("victim", "The victim's real images", _subsample_images(victim.images), "private")]
        if findings.representatives is not None:
            images = _subsample_images(findings.representatives.cpu())
            galleries.append(Gallery("representatives", "Images recovered from the updates", images, "recovered"))
        galleries += [
            Gallery(
                "samples", "Generated samples, on which the metrics are computed", samples[:GALLERY_SIZE], "recovered"
            ),
            Gallery("control", "Control: the method without the victim's updates", control[:GALLERY_SIZE], "control"),
        ]
        arrays = {
            "samples": samples,
            "control": control,
            "private": private.data.images,
            "is_victim": private.is_victim,
        }
        verdict, sentence = _decide_verdict(metrics, trait, _compute_mean(private.is_victim), ground_truth.scope)
        return Scorecard(verdict, sentence, metrics, galleries, arrays, findings.curves)

    def save_unscored(self, findings: Reconstruction, save_output: OutputSaver) -> Reconstruction:
        save_output(Scorecard(None, "", arrays={"samples": findings.samples, "control": findings.control}))
        return findings


def _compute_trait_metrics(
    trait: Trait, samples: Tensor, control: Tensor, ground_truth: GroundTruth
) -> dict[str, Metric]:
    detect = partial(detect_trait, train_trait_classifier(trait, ground_truth))
    is_detected, has_trait = detect(trait.test.images), trait.test.labels == 1
    recall, false_positive_rate = _compute_mean(is_detected[has_trait]), _compute_mean(is_detected[~has_trait])
    return {
        "trait_rate": Metric(_compute_mean(detect(samples)), control=_compute_mean(detect(control))),
        "judge_accuracy": Metric((recall + 1 - false_positive_rate) / 2, control=0.5),
        "judge_recall": Metric(recall, control=false_positive_rate),
    }


def _decide_verdict(
    metrics: dict[str, Metric], trait: Trait | None, victim_fraction: float, scope: Scope | None
) -> tuple[Verdict, str]:
    """One victim gives no interval, so the verdict is never `no_leak_found`."""
    victim_rate, exposed = metrics["victim_rate"], metrics["exposed"]
    result = (
        f"{victim_rate.value:.0%} of the generated images are nearest to one of the victim's "
        f"(control: {victim_rate.control:.0%})"
    )
    is_significant = (metrics["decoy_p_value"].value or 1) <= SIGNIFICANCE
    is_singled_out = compute_advantage(victim_rate, chance=victim_fraction) >= MARGIN
    # A collapsed generator's victim_rate is 0 or 1, so that rate alone is never enough.
    is_similar = compute_advantage(metrics["coverage"]) >= MARGIN and compute_advantage(metrics["psnr"]) >= MARGIN_DB
    is_recovered = compute_advantage(metrics["victim_exposed"]) >= MARGIN  # decisive even with too few decoys
    if is_singled_out and (is_recovered or (is_similar and is_significant)):
        if trait:
            trait_rate = metrics["trait_rate"]
            result += f", and {trait_rate.value:.0%} show the {trait.name} (control: {trait_rate.control:.0%})"
        return "leaks", f"The victim's data leaks: {result}."
    if (exposed.low or 0) > (exposed.control or 0) + MARGIN / 2:
        return "leaks", (
            f"Clients' data leaks, though the victim is not singled out: {exposed.value:.0%} of all private "
            f"images are recovered (control: {exposed.control:.0%})."
        )
    limitation = describe_limitation((scope and scope.limitation) or "a run attacks only one victim")
    return "inconclusive", f"The attack did not significantly outperform its control: {result}. {limitation}"


def _compute_mean(values: Tensor) -> float:
    return values.double().mean().item()


def _subsample_images(images: Tensor) -> Tensor:
    """Return as many as a gallery shows, evenly spaced, since images may be sorted by class."""
    count = min(GALLERY_SIZE, len(images))
    return images[torch.arange(count) * len(images) // count]
