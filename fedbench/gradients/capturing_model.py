"""The gradients of several candidate batches from one pass of a model, verified against autograd."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedbench._internal.interception import Handlers, override_operations
from fedbench.federation.messages import get_trainable_parameters
from fedbench.gradients.factored_layers import FactoredLayers, LayerCapture
from fedbench.gradients.introspection import are_close, isolate_pass, project_logits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FactoredGradient:
    """Each candidate's gradient of the weight of `layer`, as the factors of `errors.mT @ inputs`.

    Attributes:
        layer: The call that produced the factors.
        errors: The gradient at the layer's output, as candidates x rows x output channels.
        inputs: The layer's input, as candidates x rows x features.
    """

    layer: LayerCapture
    errors: Tensor
    inputs: Tensor

    def materialize(self) -> Tensor:
        """Return the product of the factors."""
        return self.errors.mT @ self.inputs


Gradients = dict[str, Tensor | FactoredGradient]  # by parameter name, with candidates as the first dimension


class CapturingModel:
    """Runs a model on several candidate batches at once, with the result that each would have alone.

    The factored gradients are checked against autograd's. If they differ, the model runs its own operations, the
    captures only describe its layers, and autograd computes every gradient.

    Args:
        model: The model. Its weights must not change afterward.
        example: Any batch of images.

    Attributes:
        layers: The handlers that capture the model's layers.
        uncaptured: The trainable parameters whose gradients autograd computes, by name.
    """

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self.model = model
        self.layers = FactoredLayers(dict(model.named_parameters()))
        self._can_batch_by_shape: dict[torch.Size, bool] = {}
        try:
            with isolate_pass(model):
                self.uncaptured = self._find_uncaptured(example)
            self.layers = self._build_layers()
            is_factored = self._matches_autograd(example[None, :2]) or self._matches_in_float64(example[None])
        except Exception:  # if the error is the model's own, autograd raises it again
            log.debug("The model cannot run with its layers replaced", exc_info=True)
            is_factored = False
        if not is_factored:
            log.debug("The factored gradients differ from autograd's for this model, so autograd is used")
            self.layers.is_factored, self.uncaptured = False, get_trainable_parameters(model)

    def __call__(self, batches: Tensor, handlers: Handlers | None = None) -> tuple[Tensor, list[LayerCapture]]:
        """Return the logits of all images, and the captured layers in execution order.

        Args:
            batches: Candidates x images x C x H x W.
            handlers: Further operations to override during the pass.
        """
        images = batches.flatten(0, 1)
        with torch.enable_grad(), override_operations(self.layers.start_pass(len(batches)) | (handlers or {})):
            logits = self.model(images if images.requires_grad else images.detach().requires_grad_())
        captures, self.layers.captures = self.layers.captures, []
        return logits, captures

    def compute_gradients(
        self, names: Container[str], batches: Tensor, loss: Callable[[Tensor], Tensor], handlers: Handlers | None = None
    ) -> Gradients:
        """Return each candidate's gradients, which are differentiable if gradients are enabled.

        Args:
            names: The parameters to differentiate. Those that the loss does not use are omitted from the result.
            batches: Candidates x images x C x H x W. Several candidates require `can_batch(batches)`.
            loss: Maps the logits of all images to the sum of the candidates' losses.
            handlers: Further operations to override during the pass.
        """
        logits, layers = self(batches, handlers)
        with torch.enable_grad():
            loss_value = loss(logits)
        layers = layers if self.layers.is_factored else []
        layers = [layer for layer in layers if layer.weight_name in names or (layer.bias_name or "") in names]
        uncaptured = {name: parameter for name, parameter in self.uncaptured.items() if name in names}
        variables: list[Any] = [*(layer.output for layer in layers), *uncaptured.values()]
        results = torch.autograd.grad(loss_value, variables, create_graph=torch.is_grad_enabled(), allow_unused=True)
        materialized = zip(uncaptured, results[len(layers) :], strict=True)
        gradients: Gradients = {name: value[None] for name, value in materialized if value is not None}
        for layer, output_gradient in zip(layers, results, strict=False):
            if output_gradient is None:
                continue
            errors = layer.to_rows(output_gradient, len(batches))
            if layer.bias_name and layer.bias_name in names:
                gradients[layer.bias_name] = errors.sum(1)
            if layer.weight_name in names:
                gradients[layer.weight_name] = _get_weight_gradient(layer, errors)
        return gradients

    def can_batch(self, batches: Tensor) -> bool:
        """Whether candidates shaped like `batches` can share a pass: not if the model mixes the images of a batch."""
        if self.uncaptured or len(batches) < 2:
            return False
        if (shape := batches.shape[1:]) not in self._can_batch_by_shape:
            # The actual candidates may be equal or blank, which would hide any mixing.
            pair = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)).to(batches)
            pair[1] /= 2
            self._can_batch_by_shape[shape] = False
            with suppress(RuntimeError, ValueError):  # raised by a forward pass with a fixed batch size
                self._can_batch_by_shape[shape] = self._matches_autograd(pair) or self._matches_in_float64(pair)
        return self._can_batch_by_shape[shape]

    def _build_layers(self) -> FactoredLayers:
        parameters = self.model.named_parameters()
        return FactoredLayers({name: value for name, value in parameters if name not in self.uncaptured})

    def _find_uncaptured(self, example: Tensor) -> dict[str, Any]:
        """Return the trainable parameters that are used twice, or by operations that are not captured."""
        (logits, layers), trainable = self(example[None]), get_trainable_parameters(self.model)
        call_counts = Counter(name for layer in layers for name in (layer.weight_name, layer.bias_name))
        gradients = torch.autograd.grad(logits.sum(), list(trainable.values()), allow_unused=True)
        by_name = zip(trainable, gradients, strict=True)
        names = [name for name, gradient in by_name if gradient is not None or call_counts[name] > 1]
        names += [layer.bias_name for layer in layers if layer.weight_name in names and layer.bias_name]
        return {name: trainable[name] for name in names if name in trainable}

    def _matches_autograd(self, batches: Tensor) -> bool:
        """Whether the last candidate's logits and gradients, from a pass of all `batches`, are the plain model's."""
        parameters, actual_logits = get_trainable_parameters(self.model), []

        def compute_loss(logits: Tensor) -> Tensor:
            actual_logits.append(logits.detach()[-batches.shape[1] :])
            return sum(map(project_logits, logits.chunk(len(batches))), logits.new_zeros(()))

        with isolate_pass(self.model):
            loss = project_logits(expected_logits := self.model(batches[-1].detach().clone()))
            gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        expected, actual = dict(zip(parameters, gradients, strict=True)), {}
        with isolate_pass(self.model), torch.no_grad():
            for name, value in self.compute_gradients(parameters, batches.detach(), compute_loss).items():
                if isinstance(value, FactoredGradient):
                    expected[name] = value.layer.to_matrix(expected[name])
                actual[name] = value[-1] if isinstance(value, Tensor) else value.errors[-1].T @ value.inputs[-1]
        ordered = [actual[name] if name in actual else torch.zeros_like(value) for name, value in expected.items()]
        return are_close(actual_logits, [expected_logits]) and are_close(ordered, list(expected.values()))

    def _matches_in_float64(self, batches: Tensor) -> bool:
        """Distinguishes a real difference from rounding error, which ReLU or normalizing few values can amplify."""
        if any(value._backward_hooks for value in self.model.parameters()):  # a copy would lack these hooks
            return False
        precise = copy.copy(self)
        precise.model = copy.deepcopy(self.model).double()
        precise.uncaptured = {name: precise.model.get_parameter(name) for name in self.uncaptured}
        precise.layers = precise._build_layers()
        return precise._matches_autograd(batches.double())


def _get_weight_gradient(layer: LayerCapture, errors: Tensor) -> Tensor | FactoredGradient:
    inputs = layer.get_input_rows(len(errors))
    if layer.normalization is None:
        return FactoredGradient(layer, errors, inputs)
    mean, inverse_std = layer.normalization
    return (errors * (inputs - mean)).sum(1) * inverse_std
