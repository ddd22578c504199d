"""The findings of speaker audits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import nn

from fedbench.attacks.findings import Findings
from fedbench.attacks.membership.findings import Membership, MembershipScores


@dataclass(frozen=True)
class StudyResults:
    """An audit repeated at each value of one variable.

    Attributes:
        variable: The variable's display name.
        scores: The scores of each repeat, by auditor name and value.
        note: A sentence on how the requested values were adjusted, if they were.
    """

    variable: str
    scores: dict[str, dict[int | str, list[MembershipScores]]]
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class SpeakerMembership(Membership):
    """Membership findings whose candidates are speakers.

    Attributes:
        recordings: Which recordings were queried: `trained` or `unseen`.
        query_counts: The number of queries per speaker.
        error_rates: The target model's character error rate per speaker, on that kind of recording.
        study: The results of `attack.study`, if it is set.
        shadow_models: The trained shadow recognizers.
    """

    recordings: str
    query_counts: list[int]
    error_rates: list[float]
    study: StudyResults | None = None
    shadow_models: Sequence[nn.Module] = ()


@dataclass(frozen=True)
class SpeakerResult:
    """The decision on one speaker. The fields are the columns of `speakers.csv`.

    Attributes:
        speaker: The speaker ID.
        verdict: The decision.
        p_value: The uncorrected p-value.
        p_corrected: The p-value after Holm's correction.
        queries: The number of recordings queried.
        cer: The audited recognizer's character error rate.
        reference_cer: The reference recognizers' mean character error rate. None without references.
        reason: Why the verdict is `inconclusive`. Otherwise empty.
    """

    speaker: str
    verdict: Literal["member", "no_evidence", "inconclusive"]
    p_value: float
    p_corrected: float
    queries: int
    cer: float
    reference_cer: float | None
    reason: str


@dataclass(frozen=True)
class DeployedMembership(Findings):
    """The decisions on a deployed recognizer, for which there is no ground truth. `speakers` is sorted by p-value."""

    speakers: list[SpeakerResult]
