import pytest
import torch
from torch import nn

from fedbench._internal.identity import compute_job_id
from fedbench.config import compose, resolve_config
from fedbench.federation import precision
from tests.helpers import TINY, assert_same_weights, set_up_simulation


def train_federation(override=""):
    return set_up_simulation("attack=none model=mlp", TINY, override)[1].train()


def test_bfloat16_rounds_the_training_and_keeps_the_weights_in_float32():
    exact, rounded = train_federation(), train_federation("hardware.precision=bfloat16")
    assert_same_weights(exact, rounded, atol=0.01)
    assert (exact.model[-1].weight - rounded.model[-1].weight).abs().max() > 1e-6


@pytest.mark.parametrize("is_miscompiled", [False, True])
def test_compiled_training_matches_eager_even_if_the_graph_is_miscompiled(is_miscompiled, monkeypatch):
    calls = []

    def compile_graph(graph, _):
        def run_graph(*inputs):
            calls.append(graph)
            # The same outputs with other gradients.
            return [value + is_miscompiled * (value - value.detach()) for value in graph(*inputs)]

        return run_graph

    torch.compiler.reset()
    monkeypatch.setattr(precision, "compile_graph", compile_graph)
    assert_same_weights(train_federation("hardware.compile=true"), train_federation("fl.fused=false"), atol=1e-6)
    assert (len(calls) == len(set(calls))) == is_miscompiled
    assert calls


def test_a_compiled_loss_sees_a_hook_added_after_its_first_call(monkeypatch):
    monkeypatch.setattr(precision, "compile_graph", lambda graph, _: graph)
    model, inputs = nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2)
    compute_loss = precision.compile_verified(lambda model, inputs: model(inputs).sum())
    before = compute_loss(model, inputs)
    model[0].register_forward_hook(lambda layer, inputs, output: -output)
    torch.testing.assert_close(compute_loss(model, inputs), -before)


def test_precision_is_the_only_hardware_key_in_the_job_id():
    def get_job_id(*overrides):
        return compute_job_id(resolve_config(compose(list(overrides))))

    assert get_job_id() == get_job_id("hardware.compile=true", "hardware.threads=3")
    assert get_job_id() != get_job_id("hardware.precision=bfloat16")
