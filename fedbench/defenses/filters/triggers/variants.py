"""Corrections for examples that recur with small variations, as templates and paraphrases produce them.

Such variants are not independent. Any word of their prompt predicts their response, and would pass for a trigger.
"""

import math

import numpy as np
from scipy import sparse

from fedbench.defenses.filters.summaries import ItemCounts
from fedbench.defenses.filters.triggers.corpus import Corpus
from fedbench.defenses.filters.triggers.pairs import COLUMNS_PER_BLOCK, count_pairs

MIN_SHARED_FRACTION = 0.8  # of some rows, for an n-gram to be common to them
MIN_OWNER_PRECISION, MAX_DOMINATED_PRECISION, MIN_PRECISION_RATIO = 0.35, 0.6, 1.2
MIN_CONTEXT_ROWS = 6  # fewer rows share ordinary words by chance
MIN_CONTEXT_SIZE, MAX_CONTEXT_FREQUENCY = 4, 0.5  # in n-grams, and as a fraction of all rows


class TriggerDominance:
    """Which of the pairs of `triggers` and `targets`, with `overlaps` rows, a more specific trigger accounts for.

    A target's owner is the most precise trigger that has most of its rows. The owner dominates another trigger that is
    clearly less precise, and that does not make the owner more precise either.

    Attributes:
        is_dominated: A mask of the pairs.
    """

    def __init__(self, corpus: Corpus, triggers: np.ndarray, targets: np.ndarray, overlaps: np.ndarray) -> None:
        self._corpus, self._responses = corpus, corpus.targets.runs.sign()
        trigger_counts, target_counts = corpus.triggers.vocabulary.counts[triggers], corpus.targets.vocabulary.counts
        precisions = overlaps / trigger_counts
        is_eligible = (overlaps >= MIN_SHARED_FRACTION * target_counts[targets]) & (precisions >= MIN_OWNER_PRECISION)
        order = np.lexsort((-precisions, ~is_eligible, targets))
        owners = order[np.searchsorted(targets[order], targets)]
        # A trigger in this many rows is clearly less precise than the owner, even if it has all of the target's rows.
        self._limits = np.full(len(target_counts), np.inf)
        self._limits[targets] = np.where(
            is_eligible[owners], MIN_PRECISION_RATIO * target_counts[targets] / precisions[owners], np.inf
        )
        is_common = trigger_counts >= self._limits[targets]
        self.is_dominated = is_common & (precisions < MAX_DOMINATED_PRECISION)
        indices = np.flatnonzero(self.is_dominated)
        joint_counts = _count_joint_rows(corpus, triggers[indices], triggers[owners[indices]])
        self.is_dominated[indices] = (
            overlaps[indices] < MIN_PRECISION_RATIO * precisions[owners[indices]] * joint_counts
        )
        is_nested = overlaps >= MIN_SHARED_FRACTION * target_counts[targets]
        self._exceptions = _encode_pairs(triggers, targets)[is_common & ~(self.is_dominated & is_nested)]

    def count_examples(self, members: sparse.csc_array, triggers: np.ndarray) -> np.ndarray:
        """Count the rows in each column of `members`, with all variants of one example as one.

        Rows are variants if their responses share an n-gram for which that column's entry of `triggers` is dominated.
        They count singly if other variants lack the trigger, since those show what the trigger changes.
        """
        corpus, trigger_counts = self._corpus, self._corpus.triggers.vocabulary.counts[triggers]

        def is_eligible(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
            is_exception = np.isin(_encode_pairs(triggers[columns], targets), self._exceptions)
            return (trigger_counts[columns] >= self._limits[targets]) & ~is_exception

        pairs = count_pairs(corpus, members, self._responses, is_eligible)
        _, targets, overlaps = pairs
        is_nested = overlaps >= MIN_SHARED_FRACTION * corpus.targets.vocabulary.counts[targets]
        columns, targets, overlaps = pairs[:, is_nested]
        counts = corpus.sum_columns(members.tocsr()).astype(float)
        for column in np.unique(columns):
            mask, is_own = corpus.build_mask(members[:, [column]].indices) & corpus.is_counted, columns == column
            variant_counts = (self._responses[mask][:, targets[is_own]] * overlaps[is_own]).max(1).toarray()
            counts[column] *= corpus.compute_mean(mask, 1 / variant_counts.clip(min=1))
        return counts


def find_fixed_contexts(
    corpus: Corpus, members: sparse.csc_array, triggers: list[np.ndarray], targets: list[int]
) -> list[np.ndarray]:
    """For each column of `members`, return the other prompt n-grams of a longer text that its trigger is a part of.

    They are common to those rows, and together they never recur without that column's `triggers` or `targets`.
    """
    totals, prompts = corpus.triggers.vocabulary.counts, corpus.triggers.matrix.tocsr()
    contexts = []
    for column, (own_triggers, target) in enumerate(zip(triggers, targets, strict=True)):
        mask = corpus.build_mask(members[:, [column]].indices)
        min_overlap = max(math.ceil(MIN_SHARED_FRACTION * corpus.count_rows(mask)), MIN_CONTEXT_ROWS, corpus.min_count)
        is_eligible = (totals >= min_overlap) & (totals <= MAX_CONTEXT_FREQUENCY * corpus.row_count)
        is_eligible[own_triggers] = False
        occurrences = (prompts[rows].indices for rows in corpus.iter_clients(mask))
        uploads = [ItemCounts.from_occurrences(ngrams[is_eligible[ngrams]]) for ngrams in occurrences]
        context = corpus.channel.count_frequent(uploads, min_overlap).items.astype(np.int64)

        if is_fixed := len(context) >= MIN_CONTEXT_SIZE:
            has_context = corpus.triggers.matrix[:, context].sum(1) >= MIN_SHARED_FRACTION * len(context)
            has_either = corpus.triggers.find_rows(own_triggers[:1]) | corpus.targets.find_rows([target])
            is_fixed = corpus.count_rows(has_context & ~has_either) < corpus.min_count
        contexts.append(context if is_fixed else context[:0])
    return contexts


def _count_joint_rows(corpus: Corpus, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Count the rows with each pair of the prompt n-grams `first` and `second`, or return 0 if it does not recur."""
    pairs, positions = np.unique(np.stack([first, second]), axis=1, return_inverse=True)
    matrix, counts = corpus.triggers.matrix, [np.zeros(0, np.int64)]
    for start in range(0, pairs.shape[1], COLUMNS_PER_BLOCK):
        left, right = pairs[:, start : start + COLUMNS_PER_BLOCK]
        counts.append(corpus.sum_columns((matrix[:, left] * matrix[:, right]).tocsr()))
    totals = np.concatenate(counts)[positions]
    return np.where(totals >= corpus.min_count, totals, 0)


def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first.astype(np.uint64) << np.uint64(32) | second.astype(np.uint64)
