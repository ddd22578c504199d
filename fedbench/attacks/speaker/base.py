"""The auditor interface, and its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbench._internal.random_streams import Streams
from fedbench.attacks.membership.findings import MembershipScores
from fedbench.tasks.speech import RecognitionResult, Speech
from fedbench.tasks.transcripts import Answer

type Bag = np.ndarray  # one speaker's features, as in multiple-instance learning: recordings x features


@dataclass(frozen=True)
class QueryBatch:
    """Recordings and their transcripts.

    Attributes:
        speech: The recordings, with their true texts.
        answers: The audited recognizer's output for each recording.
        references: The outputs of each reference recognizer, which was not trained on these speakers.
    """

    speech: Speech
    answers: Sequence[Answer]
    references: Sequence[Sequence[RecognitionResult]] = ()


@dataclass(frozen=True)
class QueryFeatures:
    """The features of one recognizer's outputs: a bag for each of the `candidates` and known `non_members`."""

    candidates: Sequence[Bag]
    non_members: Sequence[Bag]


@dataclass(frozen=True)
class LabeledFeatures:
    """Training data for an auditor: a shadow recognizer's `features`, and `is_member` for each of the candidates."""

    features: QueryFeatures
    is_member: np.ndarray


class Auditor(ABC):
    """A classifier of speakers into members and non-members.

    Attributes:
        uses_references: Whether its features include the reference recognizers' outputs.
        uses_confidence: Whether its features include the audited recognizer's confidence.
    """

    uses_references = False
    uses_confidence = False

    @abstractmethod
    def extract_features(self, batch: QueryBatch) -> np.ndarray:
        """Return a row of features for each recording in `batch`."""

    @abstractmethod
    def fit(self, datasets: Sequence[LabeledFeatures], query_count: int, streams: Streams) -> list[float]:
        """Train from scratch on `datasets`, whose bags have up to `query_count` rows. Return the losses, if any."""

    @abstractmethod
    def score_candidates(self, features: QueryFeatures) -> MembershipScores:
        """Return the membership scores of `features.candidates`."""
