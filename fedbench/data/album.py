"""Labeled image datasets with a fixed public, test and private split, whose pixels are decoded on demand."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbench.data.partitions import Partitioner
from fedbench.data.population import Population
from fedbench.errors import UserError
from fedbench.tasks.classification import LabelledImages

PUBLIC, TEST, PRIVATE = range(3)


@dataclass(frozen=True)
class Album:
    """An image dataset. Indexing it with an index array decodes those images.

    Attributes:
        labels: The class index of each image.
        parts: `PUBLIC`, `TEST` or `PRIVATE` for each image. Any other value excludes the image.
        read: Maps an index array to images, as N x C x H x W in [0, 1].
        classes: The number of classes.
        credit: The attribution that reports print.
    """

    labels: np.ndarray
    parts: np.ndarray
    read: Callable[[np.ndarray], Tensor]
    classes: int
    credit: str = ""

    def __getitem__(self, indices: np.ndarray) -> LabelledImages:
        return LabelledImages(self.read(indices), torch.from_numpy(self.labels[indices]).long())


def split_three_ways(labels: np.ndarray) -> np.ndarray:
    """Return `Album.parts` for `labels`: 40% public, 40% private and 20% test, stratified and the same for any seed."""
    by_class = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    return np.resize([PUBLIC, PRIVATE, TEST, PUBLIC, PRIVATE], len(labels))[by_class.argsort()]


def partition_album(
    album: Album,
    partitioner: Partitioner,
    client_count: int,
    rng: np.random.Generator,
    *,
    public_samples: int | None,
    test_samples: int | None,
) -> Population:
    """Partition the private images of `album` with `partitioner` among `client_count` clients, drawing from `rng`.

    The public and test sets have at most `public_samples` and `test_samples` images. They do not depend on `rng`,
    because priors are cached by the public images.
    """

    def read_part(part: int, max_count: int | None, name: str) -> LabelledImages:
        if not len(indices := np.flatnonzero(album.parts == part)):
            raise UserError(f"The dataset's split leaves no {name} images. It needs more images.")
        return album[np.random.default_rng(0).permutation(indices)[:max_count]]

    pool = rng.permutation(np.flatnonzero(album.parts == PRIVATE))
    partition = partitioner.partition_samples(pool, album.labels, client_count, rng)
    private_indices = np.sort(np.concatenate(partition))  # seeds that select the same images share a cache entry
    private = album[private_indices]
    clients = [private[np.searchsorted(private_indices, indices)] for indices in partition]
    public, test = read_part(PUBLIC, public_samples, "public"), read_part(TEST, test_samples, "test")
    return Population(clients, public, test, album.classes, credit=album.credit)
