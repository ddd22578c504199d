"""Everything that determines a trained federation."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from fedbench._internal.random_streams import Streams
from fedbench.federation.algorithms.base import FederatedAlgorithm
from fedbench.federation.hooks import Defense, Deployment
from fedbench.federation.precision import FULL_PRECISION, PrecisionConfig
from fedbench.federation.settings import TrainingConfig
from fedbench.tasks.base import Examples, Task


@dataclass(frozen=True)
class Scenario:
    """The inputs of a `Federation`.

    Attributes:
        clients: Each client's examples.
        build_model: Returns a newly initialized model.
        task: The batching, loss and quality metrics.
        recipe: The `fl` config.
        streams: The source of all randomness.
        test: The examples on which the global model is evaluated.
        defenses: The builder of each defense, in order of application.
        protected: The client that the attack targets.
        arithmetic: The clients' precision and compilation options.
        algorithm: Replaces the algorithm that `recipe` selects; each federation trains a copy. Attacks and defenses
            still read `recipe`, so the two should agree on local training, as a wrapper of `recipe.build_algorithm()`
            does.
    """

    clients: Sequence[Examples]
    build_model: Callable[[], nn.Module]
    task: Task
    recipe: TrainingConfig
    streams: Streams
    test: Examples | None = None
    defenses: Sequence[Callable[[Deployment], Defense]] = ()
    protected: int = 0
    arithmetic: PrecisionConfig = FULL_PRECISION
    algorithm: FederatedAlgorithm | None = None

    def build_algorithm(self) -> FederatedAlgorithm:
        """Return a copy of `algorithm`, or else the algorithm that `recipe` selects."""
        return copy.deepcopy(self.algorithm) if self.algorithm else self.recipe.build_algorithm()

    def build_initial_model(self) -> nn.Module:
        """Return the model with the initial weights that `streams` determines."""
        with self.streams.torch("initialisation"):
            return self.build_model()
