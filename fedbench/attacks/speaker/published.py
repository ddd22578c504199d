"""The two Audio Auditors of Miao et al., and the control that shares their classifier."""

import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Indel
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from fedbench._internal.random_streams import Streams
from fedbench.attacks.membership.findings import MembershipScores
from fedbench.attacks.speaker.base import Auditor, Bag, LabeledFeatures, QueryBatch, QueryFeatures
from fedbench.tasks.speech import Recording
from fedbench.tasks.transcripts import Answer

FRAMES_PER_SECOND = 100
STATISTICS = (np.sum, np.max, np.min, np.mean, np.median, np.std, np.var)


class SklearnAuditor(Auditor):
    """Pools each speaker's bag into one row for a scikit-learn classifier of `classifier_type`."""

    classifier_type: type[DecisionTreeClassifier | RandomForestClassifier]
    class_weight: str | None = None

    @abstractmethod
    def extract_row(self, recording: Recording, answer: Answer) -> tuple[float, ...]:
        """Return the features of one `recording` and its `answer`."""

    @abstractmethod
    def pool_bag(self, bag: Bag) -> np.ndarray:
        """Return a fixed-length vector for `bag`."""

    def extract_features(self, batch: QueryBatch) -> np.ndarray:
        return np.array(list(map(self.extract_row, batch.speech.recordings, batch.answers, strict=True)))

    def fit(self, datasets: Sequence[LabeledFeatures], query_count: int, streams: Streams) -> list[float]:
        self.query_count = query_count
        self.classifier = self.classifier_type(class_weight=self.class_weight, random_state=streams.seed % 2**32)
        rows = [self.pool_bag(bag) for data in datasets for bag in data.features.candidates]
        self.classifier.fit(rows, np.concatenate([data.is_member for data in datasets]))
        return []

    def score_candidates(self, features: QueryFeatures) -> MembershipScores:
        probabilities = self.classifier.predict_proba([self.pool_bag(bag) for bag in features.candidates])
        return MembershipScores(probabilities[:, 1] - 0.5)


class TreeAuditor(SklearnAuditor):
    """The 2019 auditor: a decision tree on each query's transcript hash, confidence and frame count."""

    classifier_type = DecisionTreeClassifier
    uses_confidence = True

    def extract_row(self, recording: Recording, answer: Answer) -> tuple[float, ...]:
        return zlib.crc32(answer.text.encode()), answer.confidence or 0, recording.seconds * FRAMES_PER_SECOND

    def pool_bag(self, bag: Bag) -> np.ndarray:
        # A short bag is repeated, since a padding value would itself determine the prediction.
        return bag[np.arange(self.query_count) % len(bag)].ravel()


class ForestAuditor(SklearnAuditor):
    """The 2021 auditor: a random forest on seven statistics of five features, from transcripts alone."""

    classifier_type = RandomForestClassifier

    def extract_row(self, recording: Recording, answer: Answer) -> tuple[float, ...]:
        return *_compare_texts(recording.text, answer.text), *_compute_duration_features(recording)

    def pool_bag(self, bag: Bag) -> np.ndarray:
        return np.concatenate([statistic(bag, axis=0) for statistic in STATISTICS])


class ControlAuditor(ForestAuditor):
    """The control: it uses durations and true texts, and none of the recognizer's output."""

    class_weight = "balanced"  # its features may carry no signal, and it should then favor neither class

    def extract_row(self, recording: Recording, answer: Answer) -> tuple[float, ...]:
        return *_compute_duration_features(recording), len(recording.text), len(recording.text.split())


def _compute_duration_features(recording: Recording) -> tuple[float, float]:
    frame_count = recording.seconds * FRAMES_PER_SECOND
    return frame_count, frame_count / max(len(recording.text), 1)


def _compare_texts(text: str, transcript: str) -> tuple[float, float, float]:
    """Return the word similarity per true word, and the summed codes of the missing and of the extra characters.

    As in the authors' code, missing characters are divided by the length of `text`, and extra ones by that of
    `transcript`.
    """
    words = text.split()
    similarity = sum(map(_compute_word_cosine, words, transcript.split(), strict=False)) / max(len(words), 1)
    edits = Indel.editops(text, transcript)
    missing = sum(ord(text[edit.src_pos]) for edit in edits if edit.tag == "delete")
    extra = sum(ord(transcript[edit.dest_pos]) for edit in edits if edit.tag == "insert")
    return similarity, missing / max(len(text), 1), extra / max(len(transcript), 1)


def _compute_word_cosine(left: str, right: str) -> float:
    """Return the cosine similarity of two words' letter counts."""

    def dot(word: str, other: str) -> int:
        return sum(count * other.count(letter) for letter, count in Counter(word).items())

    return dot(left, right) / max(dot(left, left) * dot(right, right), 1) ** 0.5
