"""Counting the rows that two features have in common, and testing that overlap against chance."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.special import betaln

from fedbench.defenses.filters.summaries import ItemCounts
from fedbench.defenses.filters.triggers.corpus import Corpus

COLUMNS_PER_BLOCK = 512

PairPredicate = Callable[[np.ndarray, np.ndarray], np.ndarray]


def count_pairs(
    corpus: Corpus, first: sparse.sparray, second: sparse.sparray, is_eligible: PairPredicate
) -> np.ndarray:
    """Return three rows: the columns of `first` and of `second` that recur together, and their number of rows.

    Args:
        corpus: The rows, which are also those of both matrices.
        first: Whether each row has each feature.
        second: The same, for other features.
        is_eligible: Given parallel arrays of columns, returns a mask of the pairs to count.
    """
    first, second, width = first.tocsr(), second.tocsr().astype(np.int32), max(second.shape[1], 1)
    clients = [(first[rows].T.tocsr(), second[rows]) for rows in corpus.iter_clients(corpus.is_counted)]
    pairs = [np.zeros((3, 0), np.int64)]
    for start in range(0, first.shape[1], COLUMNS_PER_BLOCK):
        uploads = []
        for client_first, client_second in clients:
            product = (client_first[start : start + COLUMNS_PER_BLOCK] @ client_second).tocoo()
            columns = product.row.astype(np.int64) + start
            mask = is_eligible(columns, product.col)
            items = (columns * width + product.col)[mask].astype(np.uint64)
            uploads.append(ItemCounts(items, product.data[mask].astype(np.int64)))
        items, overlaps = corpus.channel.count_frequent(uploads, corpus.min_count)
        pairs.append(np.stack([*np.divmod(items.astype(np.int64), width), overlaps]))
    return np.concatenate(pairs, 1)


def compute_evidence(overlaps: np.ndarray, first: np.ndarray, second: np.ndarray, total: int) -> np.ndarray:
    """Return the hypergeometric surprisal, in nats, of `overlaps` between `first` and `second` of `total` rows.

    It is 0 where an overlap is no larger than expected.
    """

    def log_binomial(count: np.ndarray | int, chosen: np.ndarray) -> np.ndarray:
        return -betaln(count - chosen + 1, chosen + 1) - np.log(count + 1)

    surprisals = (
        log_binomial(total, first) - log_binomial(second, overlaps) - log_binomial(total - second, first - overlaps)
    )
    return np.where(overlaps * total > first * second, surprisals, 0)
