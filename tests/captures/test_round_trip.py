import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedbench.captures import write_capture
from fedbench.captures.description import read_description
from fedbench.captures.reader import read_capture

QUICK = settings(derandomize=True, deadline=None, max_examples=10)
CONVERTERS = {
    "model": lambda model: model,
    "wrapped": lambda model: {f"module.{name}": value for name, value in model.state_dict().items()},
    "flower": lambda model: [value.numpy() for value in model.state_dict().values()],
}
LOCAL_TRAINING = st.fixed_dictionaries(
    dict.fromkeys(("samples", "batch_size", "epochs"), st.integers(1, 50))
    | {
        "lr": st.floats(1e-9, 10),
        "momentum": st.floats(0, 0.999, allow_subnormal=False),
        "mode": st.sampled_from(["train", "eval"]),
    }
)
MODEL_INPUT = st.fixed_dictionaries(
    {
        "shape": st.tuples(st.just(3), st.integers(1, 300), st.integers(1, 300)).map(list),
        "mean": st.lists(st.floats(0, 1, allow_subnormal=False), min_size=3, max_size=3),
        "std": st.lists(st.floats(0, 1, exclude_min=True, allow_subnormal=False), min_size=1, max_size=1),
    }
)


@st.composite
def draw_network_and_delta(draw):
    """A network with or without biases and buffers, and a delta for its first parameter and some of the others."""
    torch.manual_seed(draw(st.integers(0, 2**32 - 1)))
    network = nn.Sequential()
    for _ in range(draw(st.integers(1, 5))):
        network.append(nn.Conv2d(*(draw(st.integers(1, 3)) for _ in range(3)), bias=draw(st.booleans())))
        if draw(st.booleans()):
            network.append(nn.Sequential(nn.BatchNorm2d(2, affine=draw(st.booleans()))))
    parameters = enumerate(network.named_parameters())
    delta = {name: torch.randn_like(value) for index, (name, value) in parameters if not index or draw(st.booleans())}
    return network, delta


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
@QUICK
@given(case=draw_network_and_delta(), model_input=MODEL_INPUT, local=LOCAL_TRAINING)
def test_weights_and_description_round_trip(convert, case, model_input, local):
    network, delta = case
    trained = copy.deepcopy(network)
    for name, value in trained.state_dict().items():
        value += delta.get(name, int("running" in name))
    with TemporaryDirectory() as directory:
        write_capture(directory, convert(network), after=convert(trained), **model_input, **local)
        _, weights, update = read_capture(Path(directory), trained)
        assert read_description(Path(directory)).model_dump() == {"format": 1, "input": model_input, "local": local}
    torch.testing.assert_close(weights, network.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(update.delta, delta)
    torch.testing.assert_close(update.buffers, dict(trained.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@QUICK
@given(case=draw_network_and_delta())
def test_gradient_round_trips_exactly(dtype, case):
    network, delta = case
    gradient = [delta[name].to(dtype) if name in delta else None for name, _ in network.named_parameters()]
    with TemporaryDirectory() as directory:
        write_capture(directory, network, gradient=gradient, shape=(1, 8, 8), samples=1, mode="eval")
        _, _, update = read_capture(Path(directory), network)
    expected = {name: -value.to(dtype).float() for name, value in delta.items()}
    torch.testing.assert_close(update.delta, expected, rtol=0, atol=0)
