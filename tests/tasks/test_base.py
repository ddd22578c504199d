import pytest
import torch
from lightning import Fabric
from torch import nn

from fedbench._internal.random_streams import Streams
from fedbench.federation.rounds import Federation
from fedbench.federation.scenario import Scenario
from fedbench.federation.settings import TrainingConfig
from fedbench.tasks.base import Task
from fedbench.tasks.classification import Classification
from fedbench.tasks.instruction_tuning import InstructionTuning, Questions, Row
from fedbench.tasks.speech import Recording, Speech, Transcription
from tests.helpers import build_test_experiment, build_toy_model, generate_noise_images


class CharacterModel(nn.Module):
    """Treats each character of a response as a token."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.randn(128))

    def forward(self, batch):
        tokens = [list(row.response.encode()) for row in batch]
        losses = torch.stack([-self.logits.log_softmax(0)[row].sum() for row in tokens])
        return losses, torch.tensor(list(map(len, tokens)))


def build_classification():
    return Classification(), build_toy_model(), generate_noise_images(3), torch.ones(3)


def build_instruction_tuning():
    rows = [Row("?", (answer,)) for answer in ("abc", "d", "ef")]
    return InstructionTuning(), CharacterModel(), Questions(rows), torch.tensor([3.0, 1.0, 2.0])


def build_transcription():
    recordings = [
        Recording("s", text, torch.randn(count, 40), 1.0) for text, count in [("ab", 50), ("a", 13), ("b a", 32)]
    ]
    model = build_test_experiment("attack=speaker_audit model=conv_ctc model.width=16").model((40,), 4)
    return Transcription(" ab"), model, Speech(recordings), torch.ones(3)


@pytest.mark.parametrize(
    ("build_case", "input_type"),
    [(build_classification, "images"), (build_instruction_tuning, "text"), (build_transcription, "speech")],
)
def test_per_example_losses_are_in_order_and_average_to_the_batch_loss(build_case, input_type):
    torch.manual_seed(0)
    task, model, data, weights = build_case()
    losses = task.compute_per_example_loss(model.eval(), data)
    (batch,) = task.batches(data, torch.arange(3), 3)
    actual, expected = losses @ weights / weights.sum(), task.loss(model, batch)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(losses, Task.compute_per_example_loss(task, model, data), atol=1e-4, rtol=1e-4)
    assert task.input_type == input_type


def test_a_plug_in_task_with_only_batches_loss_and_evaluate_trains():
    class Regression:
        def batches(self, data, order, size):
            return (data[indices] for indices in order.split(size))

        def loss(self, model, batch):
            return self.evaluate(model, batch)["error"].mean()

        def evaluate(self, model, data):
            return {"error": (model(data[:, :1]) - data[:, 1:]).square().flatten()}

    inputs = torch.linspace(-1, 1, 12)
    data, recipe = torch.stack([inputs, 3 * inputs], 1), TrainingConfig(rounds=10, lr=0.3, clients=2, batch_size=2)
    scenario = Scenario([data[::2], data[1::2]], lambda: nn.Linear(1, 1), Regression(), recipe, Streams(0))
    trained = Federation(scenario, Fabric(accelerator="cpu")).train()
    assert trained.model.weight.item() == pytest.approx(3, abs=0.01)
