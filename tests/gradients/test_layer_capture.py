import torch
from torch import nn

from fedbench.gradients.layer_capture import capture_calls, capture_inputs


def test_differentiable_outputs_survive_in_place_activations_in_a_frozen_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 1)).requires_grad_(False)
    inputs = torch.randn(3, 4)
    with capture_calls(model[2], model[0], differentiable=True) as calls:
        loss = model(inputs).sum()
    expected = model[0](inputs)
    assert [call.layer for call in calls] == [model[0], model[2]]
    assert calls[0].input is inputs
    torch.testing.assert_close(calls[0].output, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, calls[0].output)[0], model[2].weight * (expected > 0))


def test_capture_inputs_stops_before_the_last_requested_layer():
    model, inputs = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(2, 1)), torch.randn(3, 4)
    with capture_calls(*model) as calls:
        captured = capture_inputs(model, ["1.weight", "0.weight"], inputs)
    assert [call.layer for call in calls] == [model[0]]
    torch.testing.assert_close(captured, [model[0](inputs), inputs])
