"""The auditor of `speaker_audit`: it weights each recording's residuals, and pools any number of recordings."""

from collections.abc import Sequence

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from fedbench._internal.random_streams import Streams
from fedbench.attacks.membership.findings import MembershipScores
from fedbench.attacks.speaker.base import Auditor, Bag, LabeledFeatures, QueryBatch, QueryFeatures
from fedbench.attacks.speaker.p_values import compute_p_values
from fedbench.attacks.speaker.residuals import CONFIDENCE_COLUMN, QUALITY_COUNT, compute_features, compute_residuals

TRAINING_STEPS = 120
REGULARIZATION = 0.02  # toward equal weights, since about a hundred speakers would overfit free ones


class ResidualClassifier(LightningModule):
    """Logistic regression on a speaker's pooled residuals. Untrained, it weights the quality measures equally."""

    def __init__(self) -> None:
        super().__init__()
        self.weight_offsets = nn.Parameter(torch.zeros(QUALITY_COUNT))
        self.threshold = nn.Parameter(torch.tensor(0.0))
        self.log_scale = nn.Parameter(torch.tensor(0.0))
        self.correlation_logit = nn.Parameter(torch.tensor(0.0))  # between recordings of one speaker

    def score_recordings(self, residuals: Tensor) -> Tensor:
        """Return the weighted mean of `residuals` over the last dimension."""
        return residuals @ (1 + self.weight_offsets - self.weight_offsets.mean()) / QUALITY_COUNT

    def forward(self, bags: Tensor, counts: Tensor) -> Tensor:
        """Return each speaker's membership logit, from zero-padded `bags` with `counts` recordings."""
        excess = self.score_recordings(bags).sum(1) - counts * self.threshold
        return self.log_scale.exp() * excess / (1 + (counts - 1) * self.correlation_logit.sigmoid())

    def training_step(self, bags: Tensor, counts: Tensor, is_member: Tensor) -> dict[str, Tensor]:
        """Return the class-balanced `cross_entropy`, and the `loss` that adds the regularizer."""
        weights = torch.where(is_member > 0, is_member.mean(), 1 - is_member.mean()).reciprocal() / 2
        cross_entropy = binary_cross_entropy_with_logits(self(bags, counts), is_member, weights)
        penalty = self.weight_offsets.square().mean() + self.log_scale.square() / 10
        return {"loss": cross_entropy + REGULARIZATION * penalty, "cross_entropy": cross_entropy}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.1, betas=(0.8, 0.95))


class CalibratedAuditor(Auditor):
    """Scores speakers by transcript quality, calibrated for each recording's difficulty. It also works untrained.

    Args:
        uses_confidence: Whether the recognizer's confidence is a feature.
        credits_difficulty: Whether less is expected of a difficult speaker than of the average non-member.
    """

    uses_references = True

    def __init__(self, *, uses_confidence: bool = True, credits_difficulty: bool = True) -> None:
        self.uses_confidence, self.credits_difficulty = uses_confidence, credits_difficulty
        self.classifier = ResidualClassifier()

    def extract_features(self, batch: QueryBatch) -> np.ndarray:
        rows = compute_features(batch)
        if not self.uses_confidence:
            rows[:, CONFIDENCE_COLUMN] = np.nan
        return rows

    def fit(self, datasets: Sequence[LabeledFeatures], query_count: int, streams: Streams) -> list[float]:
        bags, counts = _pad_bags([bag for data in datasets for bag in compute_residuals(data.features).candidates])
        is_member = torch.tensor(np.concatenate([data.is_member for data in datasets])).float()
        self.classifier = ResidualClassifier()
        optimizer, losses = self.classifier.configure_optimizers(), []
        for _ in range(TRAINING_STEPS):
            optimizer.zero_grad()
            output = self.classifier.training_step(bags, counts, is_member)
            output["loss"].backward()
            optimizer.step()
            losses.append(output["cross_entropy"].item())
        return losses

    @torch.no_grad()
    def score_candidates(self, features: QueryFeatures) -> MembershipScores:
        residuals = compute_residuals(features, credits_difficulty=self.credits_difficulty)
        candidates, non_members = (
            [self.classifier.score_recordings(torch.tensor(bag).float()).numpy() for bag in bags]
            for bags in (residuals.candidates, residuals.non_members)
        )
        scores = self.classifier(*_pad_bags(residuals.candidates)).numpy()
        return MembershipScores(scores, compute_p_values(candidates, non_members))


def _pad_bags(bags: Sequence[Bag]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence([torch.tensor(bag).float() for bag in bags], batch_first=True)
    return padded, torch.tensor([len(bag) for bag in bags])
