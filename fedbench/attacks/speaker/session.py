"""Training one auditor on shadows and applying it to the target. Repeats resample the stored transcripts."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from fedbench._internal.random_streams import Streams
from fedbench.attacks.membership.findings import MembershipScores
from fedbench.attacks.speaker.base import Auditor, LabeledFeatures, QueryBatch, QueryFeatures
from fedbench.attacks.speaker.recognizers import ShadowRecognizer
from fedbench.tasks.speech import Speech
from fedbench.tasks.transcripts import Answer

TRAINING_BAGS_PER_CLASS = 500  # as in the 2021 paper


@dataclass(frozen=True)
class AuditData:
    """The inputs that every auditor of one target shares.

    Attributes:
        speech: The recordings of the candidates and of the public speakers.
        answers: The target's output for each recording.
        candidates: The speakers to score.
        non_members: The public speakers that neither the target nor any shadow was trained on.
        queryable: The indices of the recordings that may be queried, by speaker.
    """

    speech: Speech
    answers: Sequence[Answer]
    candidates: list[str]
    non_members: list[str]
    queryable: dict[str, list[int]]


class AuditSession:
    """Trains `auditor` on `shadows`, and scores the candidates in `data`.

    Attributes:
        training_speakers: The public speakers that the auditor can be trained on.
    """

    def __init__(self, auditor: Auditor, data: AuditData, shadows: Sequence[ShadowRecognizer]) -> None:
        self.auditor, self.data, self.shadows = auditor, data, shadows
        self.non_members = data.non_members
        self.speaker_indices = data.speech.group_by_speaker()
        shadow_members = sorted({speaker for shadow in shadows for speaker in shadow.members})
        self.training_speakers = [speaker for speaker in shadow_members + data.non_members if data.queryable[speaker]]
        results = [shadow.results for shadow in shadows]
        self.target_rows = auditor.extract_features(QueryBatch(data.speech, data.answers, results))
        self.shadow_rows = []
        for index, shadow in enumerate(shadows):
            answers = [result.answer for result in shadow.results]
            references = results[index ^ 1 :][:1]  # the other shadow of the pair, if there is one
            self.shadow_rows.append(auditor.extract_features(QueryBatch(data.speech, answers, references)))

    def fit(self, query_count: int, streams: Streams, speakers: Collection[str] | None = None) -> list[float]:
        """Train the auditor on bags of `query_count` recordings, and return its losses.

        `speakers` restricts the public speakers that are used, both here and in later calls of `score_candidates`.
        """
        allowed = [speaker for speaker in self.training_speakers if speakers is None or speaker in speakers]
        self.non_members = [speaker for speaker in self.data.non_members if speakers is None or speaker in speakers]
        rng, datasets = streams.numpy("lessons"), []
        for shadow, rows in zip(self.shadows, self.shadow_rows, strict=True):
            positives = self._oversample([speaker for speaker in allowed if speaker in shadow.members])
            negatives = [speaker for speaker in allowed if speaker not in shadow.members]
            if self.auditor.uses_references:  # a reference's errors on its own members do not measure difficulty
                negatives = [speaker for speaker in negatives if speaker in self.non_members]
            negatives = self._oversample(negatives)
            features = self._sample_features(rows, negatives + positives, query_count, rng)
            datasets.append(LabeledFeatures(features, np.repeat([False, True], [len(negatives), len(positives)])))
        return self.auditor.fit(datasets, query_count, streams.child("auditor"))

    def score_candidates(self, query_count: int, streams: Streams) -> MembershipScores:
        """Score each candidate on up to `query_count` recordings, sampled from `streams`."""
        features = self._sample_features(self.target_rows, self.data.candidates, query_count, streams.numpy("queries"))
        return self.auditor.score_candidates(features)

    def _oversample(self, speakers: list[str]) -> list[str]:
        return speakers * math.ceil(TRAINING_BAGS_PER_CLASS / len(self.shadows) / max(len(speakers), 1))

    def _sample_features(
        self, rows: np.ndarray, speakers: list[str], query_count: int, rng: np.random.Generator
    ) -> QueryFeatures:
        bags = [rows[rng.permutation(self.data.queryable[speaker])[:query_count]] for speaker in speakers]
        return QueryFeatures(bags, [rows[self.speaker_indices[speaker]] for speaker in self.non_members])
