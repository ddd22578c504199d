"""How the auditors' accuracy depends on one resource. Repeats reuse the trained recognizers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from fedbench._internal.progress import track_progress
from fedbench._internal.random_streams import Streams
from fedbench.attacks.base import Knowledge
from fedbench.attacks.membership.findings import MembershipScores
from fedbench.attacks.speaker.base import Auditor
from fedbench.attacks.speaker.calibrated import CalibratedAuditor
from fedbench.attacks.speaker.findings import StudyResults
from fedbench.attacks.speaker.published import ControlAuditor, ForestAuditor, TreeAuditor
from fedbench.attacks.speaker.recognizers import ShadowRecognizer, train_shadow_recognizers
from fedbench.attacks.speaker.session import AuditData, AuditSession
from fedbench.tasks.speech import Speech

AUDITORS: dict[str, Callable[[], Auditor]] = {
    "speaker_audit": CalibratedAuditor,
    "speaker_audit, transcripts alone": partial(CalibratedAuditor, uses_confidence=False),
    "audio_auditor": TreeAuditor,
    "audio_auditor_2021": ForestAuditor,
    "control": ControlAuditor,
}


@dataclass(frozen=True)
class AuditStudy:
    """Repeats the audit with every auditor, at each value of one variable.

    Attributes:
        vary: The variable.
        repeats: The number of query samples per value.
        values: The variable's values, unless it is `architecture`.
        models: The shadows' `model` options by name, if the variable is `architecture`.
    """

    vary: Literal["speakers", "queries", "shadows", "architecture"]
    repeats: int
    values: Sequence[int]
    models: dict[str, Any]

    def run(
        self, knowledge: Knowledge[Speech], data: AuditData, shadows: Sequence[ShadowRecognizer], query_count: int
    ) -> StudyResults:
        """Run the study on `data`. The audit's `shadows` and `query_count` are used unless they are the variable."""
        repeat_streams = [knowledge.streams.child("repeat", index) for index in range(self.repeats)]
        scores: dict[str, dict[int | str, list[MembershipScores]]] = {name: {} for name in AUDITORS}

        def create_sessions(shadows: Sequence[ShadowRecognizer]) -> dict[str, AuditSession]:
            return {name: AuditSession(build_auditor(), data, shadows) for name, build_auditor in AUDITORS.items()}

        def run_audits(value: int | str, sessions: dict[str, AuditSession], query_count: int) -> None:
            for name, session in track_progress(sessions.items(), "auditors"):
                session.fit(query_count, knowledge.streams)
                scores[name][value] = [session.score_candidates(query_count, streams) for streams in repeat_streams]

        match self.vary:
            case "queries":
                sessions, limit = create_sessions(shadows), max(len(data.queryable[name]) for name in data.candidates)
                for count in sorted({min(value, limit) for value in self.values}):
                    run_audits(count, sessions, count)
                note = f"No speaker has more than {limit} recordings."
                return StudyResults("queries", scores, note if max(self.values) > limit else "")
            case "speakers":
                for name, session in track_progress(create_sessions(shadows).items(), "auditors"):
                    limit = len(session.training_speakers)
                    scale = min(limit / max(self.values), 1)
                    for count in sorted({max(round(value * scale), 3) for value in self.values}):
                        audit = partial(_audit_with_speaker_subset, session, count, query_count)
                        scores[name][count] = list(map(audit, repeat_streams))
                note = f"The auditor has only {limit} training speakers, so the counts are scaled by {scale:.2f}."
                return StudyResults("training speakers", scores, note if scale < 1 else "")
            case "shadows":
                trained = train_shadow_recognizers(knowledge, max(self.values), data.speech)
                for count in self.values:
                    run_audits(count, create_sessions(trained[:count]), query_count)
                return StudyResults("shadows", scores)
            case "architecture":
                for name, model in self.models.items():
                    trained = train_shadow_recognizers(knowledge, len(shadows), data.speech, architecture=model)
                    run_audits(name, create_sessions(trained), query_count)
                return StudyResults("shadow architecture", scores)


def _audit_with_speaker_subset(
    session: AuditSession, speaker_count: int, query_count: int, streams: Streams
) -> MembershipScores:
    """Train on a stratified sample of the speakers, with at least one shadow member and two non-members."""
    rng, speakers = streams.numpy("teachers"), np.array(session.training_speakers)
    is_non_member = np.isin(speakers, session.data.non_members)
    non_member_count = min(max(round(speaker_count * is_non_member.mean()), 2), speaker_count - 1)
    non_members = rng.permutation(speakers[is_non_member])[:non_member_count]
    members = rng.permutation(speakers[~is_non_member])[: speaker_count - non_member_count]
    session.fit(query_count, streams, {*non_members, *members})
    return session.score_candidates(query_count, streams)
