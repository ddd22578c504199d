"""`speaker_audit` on a deployed recognizer. There are no shadows to train on, so the auditor stays untrained."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.speaker.base import QueryBatch, QueryFeatures
from fedbench.attacks.speaker.calibrated import CalibratedAuditor
from fedbench.attacks.speaker.comparability import check_comparability
from fedbench.attacks.speaker.findings import DeployedMembership, SpeakerResult
from fedbench.attacks.speaker.p_values import apply_holm_correction
from fedbench.tasks.speech import Speech, compute_error_rates
from fedbench.tasks.transcripts import Answer

SIGNIFICANCE = 0.05
MIN_GROUP_SIZE = 5  # candidates needed to detect that the non-members' source differs from theirs


@dataclass(frozen=True)
class DeployedTargets:
    """The recordings to query with.

    Attributes:
        speech: The recordings of the candidates and of the known non-members.
        non_members: The IDs of the known non-members.
        is_one_source: Whether both groups came in one list.
    """

    speech: Speech
    non_members: Collection[str]
    is_one_source: bool


class DeployedSpeakerAudit(Attack):
    """Audits a deployed recognizer. `uses_confidence` says whether its confidence scores count as evidence."""

    def __init__(self, knowledge: Knowledge, *, uses_confidence: bool) -> None:
        super().__init__(knowledge)
        self.auditor = CalibratedAuditor(uses_confidence=uses_confidence)

    def conclude(self, model: Any) -> DeployedMembership:
        """Test every speaker who is not a known non-member. `model()` returns the target samples' `QueryBatch`."""
        batch: QueryBatch = model()
        speakers, targets = batch.speech.group_by_speaker(), self.knowledge.target_samples
        candidates = {speaker: indices for speaker, indices in speakers.items() if speaker not in targets.non_members}
        non_members = [indices for speaker, indices in speakers.items() if speaker in targets.non_members]
        rows = self.auditor.extract_features(batch)

        def compute_p_values(candidate_rows: np.ndarray, credits_difficulty: bool = True) -> np.ndarray:
            bags = [candidate_rows[indices] for indices in candidates.values()]
            features = QueryFeatures(bags, [rows[indices] for indices in non_members])
            scores = CalibratedAuditor(credits_difficulty=credits_difficulty).score_candidates(features)
            assert scores.p_values is not None
            return scores.p_values

        p_values = compute_p_values(rows)
        corrected = apply_holm_correction(p_values)
        is_significant = corrected < SIGNIFICANCE
        perfect_batch = replace(batch, answers=[Answer(recording.text, 1) for recording in batch.speech.recordings])
        min_p_values = compute_p_values(self.auditor.extract_features(perfect_batch))
        checks = [
            *check_comparability(batch, list(candidates.values()), non_members, p_values < SIGNIFICANCE),
            (
                is_significant & (not targets.is_one_source and len(candidates) < MIN_GROUP_SIZE),
                "the known non-members come from another source, and too few speakers are tested to compare the two",
            ),
            (
                # References that fail on an accent would make any more robust recognizer appear to know the speaker.
                is_significant & (apply_holm_correction(compute_p_values(rows, False)) >= SIGNIFICANCE),
                "is significant only because the reference recognizers find the speaker difficult",
            ),
            (
                ~is_significant & (min_p_values * max((~is_significant).sum(), 1) >= SIGNIFICANCE),
                "even perfect transcripts would not be significant: add queries or non-members, or test fewer speakers",
            ),
        ]

        transcripts = [batch.answers, *([result.answer for result in results] for results in batch.references)]
        error_rates = np.array([compute_error_rates(batch.speech, answers)["cer"] for answers in transcripts])
        speaker_error_rates = dict(zip(speakers, error_rates.T, strict=True))
        decisions = []
        for index, (speaker, indices) in enumerate(candidates.items()):
            reason = next((reason for is_unreliable, reason in checks if is_unreliable[index]), "")
            decisions.append(
                SpeakerResult(
                    speaker=speaker,
                    verdict="inconclusive" if reason else "member" if is_significant[index] else "no_evidence",
                    p_value=float(p_values[index]),
                    p_corrected=float(corrected[index]),
                    queries=len(indices),
                    cer=float(speaker_error_rates[speaker][0]),
                    reference_cer=float(speaker_error_rates[speaker][1:].mean()) if batch.references else None,
                    reason=reason,
                )
            )
        return DeployedMembership(sorted(decisions, key=lambda decision: decision.p_value))
