"""The `fl` group: the training config, which every party knows."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedbench.settings import BelowOne, Settings

if TYPE_CHECKING:
    from fedbench.federation.algorithms.base import FederatedAlgorithm


class TrainingConfig(Settings):
    """The keys of a simulated federation, which `conf/fl/fedavg.yaml` describes one by one."""

    rounds: NonNegativeInt
    lr: PositiveFloat
    clients: PositiveInt = 10
    clients_per_round: PositiveInt | None = None
    sampling: Literal["fixed", "poisson"] = "fixed"
    dropout: BelowOne = 0.0
    anonymous: bool = False
    samples_per_round: PositiveInt | None = None
    arrival_rounds: PositiveInt = 1
    local_epochs: PositiveInt = 1
    batch_size: PositiveInt | None = None
    shuffle: bool = True
    mode: Literal["train", "eval"] = "train"
    optimizer: Literal["sgd", "adamw"] = "sgd"
    momentum: BelowOne = 0.0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = None
    schedule: Literal["constant", "linear"] = "constant"
    warm_up: NonNegativeInt = 0
    central: bool = False
    proximal: NonNegativeFloat = 0.0
    server_optimizer: Literal["sgd", "adam"] = "sgd"
    server_lr: PositiveFloat = 1.0
    eval_every: PositiveInt | None = 1
    fused: bool = True

    @model_validator(mode="after")
    def _check_cohort_size(self) -> Self:
        if self.cohort_size > self.clients:
            raise ValueError(f"clients_per_round={self.cohort_size} is more than clients={self.clients}")
        return self

    @model_validator(mode="after")
    def _check_arrival_rounds(self) -> Self:
        if self.arrival_rounds > max(self.rounds, 1):
            raise ValueError(f"arrival_rounds={self.arrival_rounds} is more than rounds={self.rounds}")
        return self

    @property
    def cohort_size(self) -> int:
        """The number of clients sampled per round; under Poisson sampling, its expected value."""
        return self.clients_per_round or self.clients

    @property
    def sampling_rate(self) -> float:
        """The probability that a given client is sampled in a round."""
        return self.cohort_size / self.clients

    @property
    def is_plain_sgd(self) -> bool:
        """Whether an update is a known sum of gradients, as attacks that replay local training require."""
        from fedbench.federation.algorithms.fedavg import has_standard_clients
        from fedbench.federation.local_training import REPLAYABLE_OPTIONS

        algorithm, has_constant_lr = self.build_algorithm(), self.schedule == "constant" and not self.warm_up
        return has_constant_lr and has_standard_clients(algorithm) and algorithm.local.uses_only(REPLAYABLE_OPTIONS)

    def build_algorithm(self) -> FederatedAlgorithm:
        """Return the algorithm that these keys select. The schema of a new algorithm overrides this method."""
        from fedbench.federation.algorithms import fedavg
        from fedbench.federation.local_training import LocalTraining

        local = LocalTraining(
            lr=self.lr,
            epochs=self.local_epochs,
            batch_size=self.batch_size,
            shuffle=self.shuffle,
            mode=self.mode,
            optimizer=self.optimizer,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            max_grad_norm=self.max_grad_norm,
        )
        schedule = fedavg.LearningRateSchedule(self.warm_up, self.rounds if self.schedule == "linear" else None)
        base_type = fedavg.FedAdam if self.server_optimizer == "adam" else fedavg.FedAvg
        algorithm: FederatedAlgorithm = base_type(local, self.server_lr, schedule)
        if self.proximal:
            algorithm = fedavg.FedProx(algorithm, self.proximal)
        return fedavg.CentralTraining(algorithm) if self.central else algorithm

    def with_client_count(self, count: int) -> Self:
        """Return the same config for `count` clients."""
        cohort_size = self.clients_per_round and min(self.clients_per_round, count)
        return self.model_copy(update={"clients": count, "clients_per_round": cohort_size})

    def count_steps(self, sample_count: int) -> int:
        """Return the number of local steps in a round for a client with `sample_count` examples."""
        return self.build_algorithm().local.count_steps(sample_count)

    def get_effective_step_size(self, sample_count: int) -> float:
        """Return how far local training on `sample_count` examples moves along a constant unit gradient."""
        return self.build_algorithm().local.get_effective_step_size(sample_count)
