"""The audit of a recognizer that fedbench trained: an auditor is trained on shadows, then queries the target."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import nn

from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.membership.findings import MembershipScores
from fedbench.attacks.scope import DefenseDescription, Scope, declare_baseline
from fedbench.attacks.speaker.base import Auditor
from fedbench.attacks.speaker.findings import SpeakerMembership
from fedbench.attacks.speaker.published import ControlAuditor
from fedbench.attacks.speaker.recognizers import recognize_cached, split_public_speakers, train_shadow_recognizers
from fedbench.attacks.speaker.session import AuditData, AuditSession
from fedbench.attacks.speaker.studies import AuditStudy
from fedbench.errors import UserError
from fedbench.tasks.speech import Speech, compute_error_rates
from fedbench.tasks.transcripts import Answer

log = logging.getLogger(__name__)


class ShadowSpeakerAudit(Attack):
    """Speaker-level membership inference with shadow models.

    Args:
        knowledge: Its `target_samples` hold the candidates' recordings.
        build_auditor: Returns an untrained auditor.
        query_count: The maximum number of recordings queried per speaker.
        recordings: Whether to query the recordings that a member trains on, or those withheld from training.
        shadow_count: The number of shadow recognizers.
        study: A study to run after the audit.
        is_strongest: Whether the audit's failure can exclude a leak.
    """

    only_queries = True

    def __init__(
        self,
        knowledge: Knowledge[Speech],
        *,
        build_auditor: Callable[[], Auditor],
        query_count: int,
        recordings: Literal["trained", "unseen"],
        shadow_count: int,
        study: AuditStudy | None = None,
        is_strongest: bool = False,
    ) -> None:
        super().__init__(knowledge)
        self.build_auditor, self.query_count, self.recordings = build_auditor, query_count, recordings
        self.shadow_count, self.study, self.is_strongest = shadow_count, study, is_strongest
        self.speech = Speech.join([knowledge.target_samples, knowledge.public])
        # The rule is the same for members and non-members, so the selection reveals no membership.
        self.queryable = {
            speaker: [index for index in indices if self.speech.recordings[index].withheld == (recordings == "unseen")]
            for speaker, indices in self.speech.group_by_speaker().items()
        }
        self.candidates = [name for name in knowledge.target_samples.group_by_speaker() if self.queryable[name]]
        self.split = split_public_speakers(knowledge, shadow_count)
        groups = [self.candidates, self.split.non_members, *self.split.members]
        if not all(any(self.queryable[speaker] for speaker in group) for group in groups):
            raise UserError(
                "Too few speakers have a recording that is withheld from training. attack.recordings=unseen needs "
                "two recordings or more per speaker, and dataset.withheld above 0."
            )

    def declare_scope(self, defenses: Sequence[DefenseDescription]) -> Scope:
        """The shadows are trained under the same defenses, so the auditor adapts to any of them."""
        if not self.is_strongest:
            return declare_baseline("speaker_audit")
        outputs = "transcripts and confidences" if self.build_auditor().uses_confidence else "transcripts alone"
        return Scope(
            f"the detection of a speaker's membership from the final model's {outputs}, "
            f"with attack.queries={self.query_count} and attack.recordings={self.recordings}"
        )

    def conclude(self, model: nn.Module) -> SpeakerMembership:
        knowledge, query_count = self.knowledge, self.query_count
        answers = self._query_target(model)
        data = AuditData(self.speech, answers, self.candidates, self.split.non_members, self.queryable)
        shadows = train_shadow_recognizers(knowledge, self.shadow_count, self.speech)

        log.info("Auditing %d speakers", len(self.candidates))
        audit, control = (AuditSession(auditor, data, shadows) for auditor in (self.build_auditor(), ControlAuditor()))
        losses = audit.fit(query_count, knowledge.streams)
        control.fit(query_count, knowledge.streams)
        indices = [index for speaker in self.candidates for index in self.queryable[speaker]]
        error_rates = compute_error_rates(self.speech[torch.tensor(indices)], [answers[index] for index in indices])
        return SpeakerMembership(
            candidate_ids=self.candidates,
            attack=audit.score_candidates(query_count, knowledge.streams),
            control=control.score_candidates(query_count, knowledge.streams),
            recordings=self.recordings,
            query_counts=[min(query_count, len(self.queryable[speaker])) for speaker in self.candidates],
            error_rates=error_rates["cer"].tolist(),
            shadow_histories=[shadow.history for shadow in shadows],
            shadow_models=[shadow.model for shadow in shadows],
            curves={"auditor loss": losses},
            run_on_surrogate=partial(self._run_on_surrogate, data) if knowledge.defenses else None,
            study=self.study.run(knowledge, data, shadows, query_count) if self.study else None,
        )

    def _query_target(self, model: nn.Module) -> list[Answer]:
        """Return an answer per recording. It is empty for the shadows' members, on whom the target is not scored."""
        skipped = {speaker for members in self.split.members for speaker in members}
        indices = [index for index, each in enumerate(self.speech.recordings) if each.speaker not in skipped]
        results = recognize_cached(self.knowledge, model, self.speech[torch.tensor(indices)])
        answers = {index: result.answer for index, result in zip(indices, results, strict=True)}
        return [answers.get(index, Answer("")) for index in range(len(self.speech))]

    def _run_on_surrogate(self, data: AuditData) -> tuple[MembershipScores, np.ndarray]:
        """Audit an undefended shadow, with the other shadow of its pair as the auditor's only shadow."""
        surrogate, shadow = train_shadow_recognizers(self.knowledge, 2, self.speech, use_defenses=False)
        # No shadow is trained on the original candidates, so they are the non-members here.
        candidates = [speaker for speaker in surrogate.members + self.candidates if self.queryable[speaker]]
        answers = [result.answer for result in surrogate.results]
        audit = AuditSession(self.build_auditor(), replace(data, answers=answers, candidates=candidates), [shadow])
        audit.fit(self.query_count, self.knowledge.streams)
        return audit.score_candidates(self.query_count, self.knowledge.streams), np.isin(candidates, surrogate.members)
