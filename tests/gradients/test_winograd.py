"""Winograd's convolution, compared with torch's."""

import pytest
import torch
from torch import nn

from fedbench.gradients import winograd
from fedbench.gradients.capturing_model import CapturingModel
from fedbench.gradients.winograd import WinogradConvolution, is_winograd_faster, transform_kernel


@pytest.mark.parametrize("shape", [(1, 3, 4, 4), (5, 3, 8, 12)])
def test_values_and_two_derivatives_match_conv2d(shape, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_CHUNK_VALUES", 1500)  # two images of the larger shape
    torch.manual_seed(0)
    maps, kernel = torch.randn(shape).double().requires_grad_(), torch.randn(2, 3, 3, 3).double()

    def differentiate_twice(output):
        (first,) = torch.autograd.grad(output.sin().sum(), maps, create_graph=True)
        return output, first, *torch.autograd.grad(first.square().sum(), maps)

    torch.testing.assert_close(
        differentiate_twice(WinogradConvolution.apply(maps, kernel, transform_kernel(kernel))),
        differentiate_twice(torch.conv2d(maps, kernel, padding=1)),
    )


@pytest.mark.parametrize(
    ("shape", "kernel_size", "expected"),
    [((4, 128, 8, 8), 3, True), ((4, 128, 8, 10), 3, False), ((4, 128, 8, 8), 1, False), ((4, 8, 8, 8), 3, False)],
)
def test_only_wide_layers_of_whole_tiles_qualify(shape, kernel_size, expected):
    assert is_winograd_faster(torch.empty(shape), torch.empty(128, shape[1], kernel_size, kernel_size)) == expected


@pytest.mark.parametrize(("candidate_count", "expected_call_count"), [(1, 0), (4, 1)])
def test_a_population_uses_it_for_stride_and_padding_one(candidate_count, expected_call_count, monkeypatch):
    torch.manual_seed(0)
    layers = nn.Conv2d(128, 128, 3, 2, 1), nn.Conv2d(128, 128, 3, 1, 1), nn.ReLU(inplace=True), nn.Conv2d(128, 128, 3)
    model, batches = nn.Sequential(*layers, nn.Flatten()), torch.rand(candidate_count, 1, 128, 32, 32)
    capturing_model, calls, apply = CapturingModel(model, batches[0]), [], WinogradConvolution.apply
    monkeypatch.setattr(WinogradConvolution, "apply", lambda *arguments: calls.append(1) or apply(*arguments))
    torch.testing.assert_close(capturing_model(batches)[0], model(batches[:, 0]), rtol=0, atol=1e-5)
    assert len(calls) == expected_call_count
