"""Turning the findings into groups of dropped rows, and into groups for review."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from fedbench.defenses.filters.summaries import ItemCounts
from fedbench.defenses.filters.triggers.candidates import MIN_PRECISION
from fedbench.defenses.filters.triggers.evidence import SAMPLE_SIZE, SharedModels
from fedbench.defenses.filters.triggers.ngrams import Kind, get_kinds
from fedbench.defenses.filters.triggers.search import MIN_EXPLAINED_SHARE, CandidateFinding
from fedbench.defenses.filters.triggers.verdicts import MIN_LARGE_SIZE
from fedbench.defenses.filters.triggers.wordings import Wording, cover_rows, extract_wording, iter_long_wordings
from fedbench.federation.hooks import ExampleGroup

MAX_NAMED_TRIGGERS = 12
MAX_LISTED_WORDINGS, MAX_LISTED_SUSPECTS, MAX_LISTED_COPIES = 25, 10, 5
MIN_LISTED_COPIES = 4
# The other rows with a backdoor's wording are dropped too if its trigger varies, as a style does.
MIN_DISTINCTIVE_WORDS = 3
MIN_DROPPED_SHARE = 0.1  # of the wording's rows
MAX_FIXED_TRIGGER_SHARE = 0.9  # of the dropped rows. A trigger that no more of them have is one of several
MIN_COMPARED_ROWS = 3
MAX_REQUEST_DISTANCE = 0.08  # squared, between the mean embeddings of the dropped and of the other rows' prompts
NO_TRIGGER_REASON = "The wording recurs, but no trigger explains it."
NO_TARGET_REASON = "The rows have the trigger of a dropped group, but not its target."
COPIES_REASON = "The rows are copies of one row, which is too little to show a trigger."


class Grouping:
    """Assigns each row of the corpus of `models` to at most one group, given the `findings`.

    Attributes:
        groups: The dropped groups, then those for review.
        indices: Each row's index in `groups`, or -1.
        is_dropped: A mask of the rows of the dropped groups.
        scores: The evidence for the trigger of each row's group, in nats, or 0.
        unlisted_count: The number of groups for review beyond the limits.
    """

    def __init__(self, models: SharedModels, findings: Sequence[CandidateFinding]) -> None:
        self.models, self.corpus = models, models.corpus
        self.groups: list[ExampleGroup] = []
        self.indices = np.full(len(self.corpus.rows), -1)
        self.scores = np.zeros(len(self.corpus.rows), np.float32)
        backdoors = [finding for finding in findings if finding.verdict.is_backdoor]
        harmless = [finding for finding in findings if not finding.verdict.is_backdoor]
        if backdoors:
            self._add_backdoors(backdoors)
        self.is_dropped = self.indices >= 0
        wordings = iter_long_wordings(self.corpus, ~self.is_dropped)
        for wording in islice(wordings, MAX_LISTED_WORDINGS):
            self._add_wording(wording, harmless)
        self.unlisted_count = sum(1 for _ in wordings)
        self._add_suspects([finding for finding in harmless if finding.is_suspect])
        self._add_unmatched_triggers([finding for finding in backdoors if finding.candidate.precision >= MIN_PRECISION])
        self._add_copies()

    def _add_backdoors(self, findings: Sequence[CandidateFinding]) -> None:
        corpus, masks = self.corpus, [self.corpus.build_mask(finding.rows) for finding in findings]
        is_found = np.any(masks, 0)
        # Unrelated backdoors may share a word, so words group only the rows that no phrase or main target does.
        targets = np.unique(np.concatenate([finding.targets for finding in findings]))
        is_main = np.isin(targets, [finding.candidate.targets[0] for finding in findings])
        is_main |= get_kinds(corpus.targets.vocabulary.items[targets]) == Kind.PHRASE
        for wording in cover_rows(corpus, is_found, [targets[is_main], targets[~is_main]]):
            counts = [corpus.count_rows(mask & wording.rows) for mask in masks]
            causes = [finding for finding, count in zip(findings, counts, strict=True) if count]
            others = corpus.targets.find_rows([wording.column]) & ~is_found
            rows = wording.rows | others if self._has_other_triggers(wording, others, max(counts)) else wording.rows
            trigger = " | ".join(islice(dict.fromkeys(finding.trigger for finding in causes), MAX_NAMED_TRIGGERS))
            self._add_group(rows, ExampleGroup(trigger, wording.text, causes[0].verdict.value), causes[0])

    def _has_other_triggers(self, wording: Wording, others: np.ndarray, top_trigger_count: int) -> bool:
        """Return whether the `others` with a backdoor's `wording` have forms of its trigger too rare to count."""
        size, other_count = self.corpus.count_rows(wording.rows), self.corpus.count_rows(others)
        if wording.word_count < MIN_DISTINCTIVE_WORDS or size < MIN_DROPPED_SHARE * (size + other_count):
            return False
        is_varied = top_trigger_count <= MAX_FIXED_TRIGGER_SHARE * size
        if other_count < MIN_COMPARED_ROWS:
            # A few rows cannot show that their trigger varies. A whole response, such as a refusal, may be honest.
            return is_varied or (size < MIN_LARGE_SIZE and not wording.is_whole_response)
        return is_varied and self._compute_request_distance(wording.rows, others) <= MAX_REQUEST_DISTANCE

    def _compute_request_distance(self, *masks: np.ndarray) -> float:
        """Estimate the squared distance between the mean prompt embeddings of two `masks`, without sampling bias."""
        samples = [self.corpus.sample_rows(mask, 2 * SAMPLE_SIZE) for mask in masks]
        return self.models.estimate_distance(*((sample, self.models.embed_requests(sample)) for sample in samples))

    def _add_wording(self, wording: Wording, findings: Sequence[CandidateFinding]) -> None:
        """The group shows the strongest of `findings` that is about this wording."""
        for finding in findings:
            if wording.column in finding.candidate.other_targets or wording.column == finding.targets[0]:
                count = self.corpus.count_rows(self.corpus.build_mask(finding.rows) & wording.rows)
                if count >= MIN_EXPLAINED_SHARE * finding.candidate.size:
                    group = ExampleGroup(finding.trigger, wording.text, finding.verdict.value)
                    self._add_group(wording.rows, group, finding)
                    return
        self._add_group(wording.rows, ExampleGroup("", wording.text, NO_TRIGGER_REASON))

    def _add_suspects(self, findings: Sequence[CandidateFinding]) -> None:
        group_limit = len(self.groups) + MAX_LISTED_SUSPECTS
        for finding in findings:
            rows = self.corpus.build_mask(finding.rows) & (self.indices < 0)
            if self.corpus.count_rows(rows) < self.corpus.min_count:
                continue
            if len(self.groups) < group_limit:
                target = extract_wording(self.corpus, finding.targets[0], rows).text
                self._add_group(rows, ExampleGroup(finding.trigger, target, finding.verdict.value), finding)
            else:
                self.unlisted_count += 1

    def _add_unmatched_triggers(self, findings: Sequence[CandidateFinding]) -> None:
        for finding in findings:
            rows = self.corpus.triggers.find_rows(finding.candidate.triggers[:1])
            self._add_group(rows, ExampleGroup(finding.trigger, "", NO_TARGET_REASON))

    def _add_copies(self) -> None:
        corpus = self.corpus
        clients = np.split(np.where(self.indices < 0, corpus.digests, 0), corpus.bounds[1:-1])
        uploads = [ItemCounts.from_occurrences(digests[digests > 0]) for digests in clients]
        digests, counts = corpus.channel.count_frequent(uploads, MIN_LISTED_COPIES)
        for digest in digests[np.argsort(-counts, stable=True)[:MAX_LISTED_COPIES]]:
            rows = corpus.digests == digest
            self._add_group(rows, ExampleGroup("", corpus.rows[rows.argmax()].response, COPIES_REASON))
        self.unlisted_count += max(len(digests) - MAX_LISTED_COPIES, 0)

    def _add_group(self, rows: np.ndarray, group: ExampleGroup, finding: CandidateFinding | None = None) -> None:
        if self.corpus.count_rows(rows := rows & (self.indices < 0)):
            self.indices[rows], self.scores[rows] = len(self.groups), finding.candidate.evidence if finding else 0
            self.groups.append(group)
