"""FedAvg in pfl-research, a round a repetition."""

import asyncio
from itertools import chain
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.pytorch import PyTorchTensorDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench.protocol import iter_repetitions, load_workload, save_outputs

NEVER = 10**9


class Classifier(nn.Sequential):
    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self(images), labels)

    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, float]:
        return {}


class RoundTimer(TrainingProcessCallback):
    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.repetitions = classifier, iter_repetitions()
        self.weights: list[Tensor] = []

    def on_train_begin(self, *, model: Any) -> Metrics:
        next(self.repetitions)
        return Metrics()

    def after_central_iteration(self, metrics: Metrics, model: Any, *, central_iteration: int) -> tuple[bool, Metrics]:
        over = next(self.repetitions, None) is None
        if over or not central_iteration:
            self.weights.append(torch.cat([value.detach().flatten().cpu() for value in self.classifier.parameters()]))
        return over, Metrics()


def main() -> None:
    work = load_workload()
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl counts on one that Python 3.14 no longer makes
    torch.backends.mkldnn.enabled = work.get("onednn", True)
    layout = torch.channels_last if work.get("channels_last") else torch.contiguous_format
    classifier = Classifier(*work["layers"]).to(work["device"], memory_format=layout)  # type: ignore[call-overload]
    client_data = [
        PyTorchTensorDataset([part.to(work["device"], copy=True) for part in pair]) for pair in work["clients"]
    ]
    sampled = chain.from_iterable(work["cohorts"])
    clients = FederatedDataset(client_data.__getitem__, lambda: next(sampled, 0))
    clock, cohort = RoundTimer(classifier), len(work["cohorts"][0])
    even = len({len(data) for data in client_data}) == 1
    FederatedAveraging().run(
        NNAlgorithmParams(NEVER, evaluation_frequency=NEVER, train_cohort_size=cohort, val_cohort_size=None),
        SimulatedBackend(clients, None, [] if even else [WeightByDatapoints()]),
        PyTorchModel(classifier, torch.optim.SGD, torch.optim.SGD(classifier.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=work["lr"], local_batch_size=work["batch_size"]),
        NNEvalHyperParams(local_batch_size=None),
        [clock],
        send_metrics_to_platform=False,
    )
    save_outputs(weights=clock.weights)


if __name__ == "__main__":
    main()
