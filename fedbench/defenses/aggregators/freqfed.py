"""FreqFed (Fereidooni et al., NDSS 2024): average the clients whose models agree in their low frequencies."""

import numpy as np
from scipy.fft import dctn
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import HDBSCAN
from torch import Tensor

from fedbench.defenses.aggregators.robust import RobustAggregator, compute_unweighted_mean
from fedbench.federation.messages import Update, Weights


class FrequencyClustering(RobustAggregator):
    """Averages the majority cluster of the clients' DCT spectra. The arguments are those of `RobustAggregator`."""

    def announce(self, weights: Weights) -> None:
        self._global_weights = weights

    def combine_updates(self, updates: list[Update]) -> Update | None:
        spectra = [self._compute_spectrum(update) for update in updates]
        distances = squareform(np.nan_to_num(pdist(spectra, "cosine"), nan=1.0))  # NaN for an all-zero model
        majority = len(updates) // 2 + 1  # as the minimum cluster size, it allows only one cluster
        clustering = HDBSCAN(majority, min_samples=1, metric="precomputed", allow_single_cluster=True, copy=True)
        return compute_unweighted_mean([updates[i] for i in np.flatnonzero(clustering.fit_predict(distances) == 0)])

    def _compute_spectrum(self, update: Update) -> np.ndarray:
        weights = (self._global_weights[name] + delta for name, delta in update.delta.items())
        return np.concatenate([_extract_low_frequencies(weight) for weight in weights])


def _extract_low_frequencies(weight: Tensor) -> np.ndarray:
    """Return the 2-D DCT coefficients of `weight` with row / height + column / width <= 1 / 2."""
    matrix = weight.detach().cpu().double().numpy().reshape(len(weight) if weight.ndim else 1, -1)
    rows, columns = np.ogrid[: matrix.shape[0], : matrix.shape[1]]
    return dctn(matrix, norm="ortho")[2 * (rows * matrix.shape[1] + columns * matrix.shape[0]) <= matrix.size]
