"""Named random streams. A stream depends only on the seed and its name, never on earlier draws."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Streams:
    """A tree of independent random streams. Each method takes the path of one stream as `name`.

    Attributes:
        seed: The seed of the root.
    """

    seed: int

    def child(self, *name: str | int) -> Streams:
        """Return the subtree at `name`."""
        digest = hashlib.sha256("/".join(map(str, (self.seed, *name))).encode()).digest()
        return Streams(int.from_bytes(digest[:7]))

    def numpy(self, *name: str | int) -> np.random.Generator:
        """Return a NumPy generator at the start of the stream `name`."""
        return np.random.default_rng(self.child(*name).seed)

    @contextmanager
    def torch(self, *name: str | int) -> Iterator[None]:
        """Seed torch's global generators from the stream `name`, and restore them on exit."""
        seed = self.child(*name).seed
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield
