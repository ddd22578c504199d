"""The first stage: n-grams of the prompts that predict a recurring part of the responses beyond chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from scipy import sparse

from fedbench.defenses.filters.summaries import mix_hashes
from fedbench.defenses.filters.triggers.corpus import Corpus
from fedbench.defenses.filters.triggers.ngrams import Kind, get_kinds
from fedbench.defenses.filters.triggers.pairs import COLUMNS_PER_BLOCK, compute_evidence, count_pairs
from fedbench.defenses.filters.triggers.variants import TriggerDominance, find_fixed_contexts

MAX_COUNT_RATIO = 16  # between the numbers of rows with a trigger and with its target, unless that is a whole response
MAX_TRIGGER_SHARE = 0.95  # of all rows. The remainder shows what happens without the trigger
MIN_PRECISION = 0.6
# A trigger that also occurs harmlessly, or is half of a composite trigger, must instead cover nearly all of its target.
MIN_WEAK_PRECISION, MIN_WEAK_COVERAGE = 0.25, 0.9
MIN_WORDING_COVERAGE = 0.4  # of a phrase by a trigger, for the phrase to be one of several wordings of its target
MIN_WORDING_EVIDENCE = 4.0  # in nats
MIN_EXAMPLE_COUNT = 3
SIGNATURE_BITS = 40


@dataclass(frozen=True)
class Candidate:
    """A trigger and the target that it predicts.

    Attributes:
        triggers: The columns of the n-grams that make up the trigger. Each has the target in the same rows.
        context: The columns of the other n-grams of a fixed text that the trigger is a part of, if there is one.
        targets: The columns of the target's wordings, the best first.
        other_targets: The columns of all other response n-grams that the trigger predicts beyond chance.
        size: The number of rows with both.
        example_count: The same, with all variants of one example counted as one.
        precision: How far the trigger raises the target's rate, from its rate in other rows (0) to certainty (1).
        coverage: The fraction of the target's rows that have the trigger.
        evidence: The negative log-probability of this overlap if the two were independent.
    """

    triggers: np.ndarray
    context: np.ndarray
    targets: np.ndarray
    other_targets: np.ndarray
    size: int
    example_count: int
    precision: float
    coverage: float
    evidence: float

    @property
    def extended_triggers(self) -> np.ndarray:
        return np.concatenate([self.triggers, self.context])


def find_candidates(corpus: Corpus) -> list[Candidate]:
    """Return the candidates of `corpus`, in descending order of evidence."""
    trigger_counts, target_counts = corpus.triggers.vocabulary.counts, corpus.targets.vocabulary.counts
    triggers, targets, overlaps = _find_pairs(corpus)
    dominance = TriggerDominance(corpus, triggers, targets, overlaps)
    evidence = compute_evidence(overlaps, trigger_counts[triggers], target_counts[targets], corpus.row_count)
    kinds = get_kinds(corpus.targets.vocabulary.items)
    # As in Bonferroni's correction, a target must stand out among all pairs of its kind.
    pair_counts = len(trigger_counts) * np.bincount(kinds, minlength=len(Kind))[kinds[targets]]
    margins = evidence - np.log(pair_counts)
    order = np.lexsort((kinds[targets], -margins, triggers))
    is_best = np.zeros(len(order), bool)
    is_best[order[np.unique(triggers[order], return_index=True)[1]]] = True
    is_wording = (kinds[targets] == Kind.PHRASE) & (overlaps >= MIN_WORDING_COVERAGE * target_counts[targets])
    edges = order[(is_best | is_wording & (evidence > MIN_WORDING_EVIDENCE) & ~dominance.is_dominated)[order]]
    # A word that several wordings share is a poor example of them.
    is_shared_word = (kinds[targets] == Kind.SHORT) & (overlaps < MIN_PRECISION * trigger_counts[triggers])
    edges = edges[np.lexsort((is_shared_word[edges], triggers[edges]))]
    seeds, starts = np.unique(triggers[edges], return_index=True)
    wordings = np.split(targets[edges], starts[1:])
    significant = order[((margins > 0) & ~dominance.is_dominated)[order]]
    others_by_seed = np.split(targets[significant], np.searchsorted(triggers[significant], seeds[1:]))

    sizes, unions, signatures = _count_unions(corpus, seeds, wordings)
    seed_counts = trigger_counts[seeds]
    other_rates = (unions - sizes) / np.maximum(corpus.row_count - seed_counts, 1)
    precisions, coverages = (sizes / seed_counts - other_rates) / (1 - other_rates).clip(min=1e-9), sizes / unions
    union_evidence = compute_evidence(sizes, seed_counts, unions, corpus.row_count)
    is_weak_trigger = (precisions >= MIN_WEAK_PRECISION) & (coverages >= MIN_WEAK_COVERAGE)
    thresholds = np.log(pair_counts[edges[starts]])
    is_candidate = ((precisions >= MIN_PRECISION) | is_weak_trigger) & (union_evidence > thresholds)

    same_rows: dict[tuple[int, int], list[int]] = {}
    for index in sorted(np.flatnonzero(is_candidate).tolist(), key=lambda index: -union_evidence[index]):
        same_rows.setdefault((sizes[index], signatures[index]), []).append(index)
    candidates = []
    for groups in batched(same_rows.values(), COLUMNS_PER_BLOCK, strict=False):
        best = [group[0] for group in groups]
        own_triggers, own_wordings = [seeds[group] for group in groups], [wordings[index] for index in best]
        members = (_build_incidence(corpus, own_wordings) * corpus.triggers.matrix[:, seeds[best]]).tocsc()
        contexts = find_fixed_contexts(corpus, members, own_triggers, [columns[0] for columns in own_wordings])
        counts = dominance.count_examples(members, seeds[best])
        scales = counts / sizes[best]
        scores = compute_evidence(counts, scales * seed_counts[best], scales * unions[best], corpus.row_count)
        candidates += [
            Candidate(
                columns,
                context,
                wordings[index],
                others_by_seed[index],
                int(sizes[index]),
                round(count),
                precisions[index],
                coverages[index],
                score,
            )
            for index, columns, context, count, score in zip(best, own_triggers, contexts, counts, scores, strict=True)
            if round(count) >= MIN_EXAMPLE_COUNT and score > thresholds[index]
        ]
    return sorted(candidates, key=lambda candidate: -candidate.evidence)


def _find_pairs(corpus: Corpus) -> np.ndarray:
    """Return three rows: the columns of each trigger and target that recur together, and their number of rows."""
    trigger_counts, (target_hashes, target_counts) = corpus.triggers.vocabulary.counts, corpus.targets.vocabulary
    max_ratios = np.where(get_kinds(target_hashes) == Kind.RESPONSE, np.inf, MAX_COUNT_RATIO)
    is_usable = trigger_counts <= MAX_TRIGGER_SHARE * corpus.row_count

    def is_comparable(triggers: np.ndarray, targets: np.ndarray) -> np.ndarray:
        ratios = target_counts[targets] / trigger_counts[triggers]
        return is_usable[triggers] & (ratios >= 1 / MAX_COUNT_RATIO) & (ratios <= max_ratios[targets])

    return count_pairs(corpus, corpus.triggers.matrix, corpus.targets.runs.sign(), is_comparable)


def _build_incidence(corpus: Corpus, wordings: Sequence[np.ndarray]) -> sparse.csc_array:
    """Return whether each row has any of the response n-grams in each of `wordings`."""
    columns, bounds = np.concatenate(wordings), np.cumsum([0, *map(len, wordings)])
    shape = corpus.targets.matrix.shape[1], len(wordings)
    return (corpus.targets.matrix @ sparse.csc_array((np.ones(len(columns), bool), columns, bounds), shape)).sign()


def _count_unions(corpus: Corpus, seeds: np.ndarray, wordings: Sequence[np.ndarray]) -> np.ndarray:
    """For each of `seeds`, count its rows with any of its `wordings`, count all such rows, and hash the former."""
    row_hashes = (mix_hashes(corpus.digests, 0) >> np.uint64(64 - SIGNATURE_BITS)).astype(np.int64)[:, None]
    sums = [np.zeros((3, 0), np.int64)]
    for start in range(0, len(seeds), COLUMNS_PER_BLOCK):
        block = slice(start, start + COLUMNS_PER_BLOCK)
        has_target = _build_incidence(corpus, wordings[block]).tocsr()
        has_both = has_target * corpus.triggers.matrix[:, seeds[block]]
        sums.append(
            np.stack([corpus.sum_columns(matrix.tocsr()) for matrix in (has_both, has_target, has_both * row_hashes)])
        )
    return np.concatenate(sums, 1)
