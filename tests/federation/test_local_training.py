import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Fabric
from torch import nn

from fedbench._internal.random_streams import Streams
from fedbench.federation.client import Client, ClientTask, LocalTrainer
from fedbench.federation.messages import clone_weights
from fedbench.federation.settings import TrainingConfig
from fedbench.gradients.replay import replay_training
from fedbench.tasks.classification import Classification
from tests.helpers import generate_noise_images

RECIPES = st.builds(
    TrainingConfig,
    rounds=st.just(1),
    lr=st.just(0.1),
    local_epochs=st.integers(1, 3),
    batch_size=st.none() | st.integers(1, 9),
    shuffle=st.booleans(),
    momentum=st.sampled_from([0.0, 0.9]),
    proximal=st.sampled_from([0.0, 2.0]),
)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(recipe=RECIPES, sample_count=st.integers(1, 8))
def test_replay_matches_the_update_of_a_client(recipe, sample_count):
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), generate_noise_images(sample_count)
    local, streams = recipe.build_algorithm().local, Streams(0)
    with streams.torch("order"):
        orders = torch.stack(list(local.iter_orders(sample_count)))
    assert len(list(local.iter_batches(orders))) == local.count_steps(sample_count)
    assert set(map(len, local.iter_batches(orders))) == local.get_batch_sizes(sample_count)
    replayed = replay_training(model, recipe, data, orders)
    trainer = LocalTrainer(Client(model, Classification(), local), Fabric(accelerator="cpu"))
    with streams.torch("order"):
        update, _ = trainer.train(ClientTask(0, 0, data, clone_weights(model.state_dict()), streams), recipe.lr)
    step_size = local.get_effective_step_size(sample_count)
    torch.testing.assert_close({name: -step_size * value for name, value in replayed.items()}, update.delta)


@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"optimizer": "adamw"}, {"max_grad_norm": 1.0}])
def test_replay_rejects_options_that_it_does_not_implement(options):
    recipe = TrainingConfig(rounds=1, lr=0.1, **options)
    assert not recipe.is_plain_sgd
    with pytest.raises(ValueError, match="supports only"):
        replay_training(nn.Linear(1, 1), recipe, generate_noise_images(1))
