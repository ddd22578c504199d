"""The trainable layers. Each holds one parameter of every client in a stack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.federation.executors.fused.layers import Layer


@dataclass
class TrainableLayer(Layer):
    """The layer of the model's parameter `name`."""

    name: str

    def load_weight(self, received: Tensor, client_count: int, row_count: int, lr: float) -> None:
        """Start a round.

        Args:
            received: The parameter's broadcast value.
            client_count: The size of the stack.
            row_count: The number of examples that each client processes in all epochs.
            lr: The rate of an in-place SGD step. With 0, the layer sets `weights.grad` for an optimizer instead.
        """
        self.received, self.lr = self._to_matrix(received), lr
        self.weights = torch.stack([self.received] * client_count)
        self.weights.grad = None if lr else torch.empty_like(self.weights)

    def backward_and_step(self, grad: Tensor, needs_input_grad: bool) -> Tensor:
        """Take a step, given `grad` at the output. Return the gradient at the input if `needs_input_grad`."""
        input_grad = self.backward(grad) if needs_input_grad else grad
        self._apply_gradient(*self._get_gradient_factors(grad))
        return input_grad

    def compute_deltas(self) -> Tensor:
        """Return each client's change of the parameter, in the parameter's shape."""
        return self._to_parameter_shape(self.weights.sub_(self.received))

    def compute_mean_delta(self, client_weights: Tensor) -> Tensor:
        """Return the mean change of the parameter, weighted by `client_weights`."""
        deltas = self.weights.sub_(self.received).flatten(1)
        return self._to_parameter_shape((client_weights @ deltas).view_as(self.received)[None])[0]

    def _get_gradient_factors(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return two batches of matrices whose product is the weight gradient."""
        raise NotImplementedError

    def _apply_gradient(self, left: Tensor, right: Tensor) -> None:
        if self.weights.grad is None:
            self.weights.baddbmm_(left, right, alpha=-self.lr)
        else:
            torch.bmm(left, right, out=self.weights.grad)

    def _to_matrix(self, weight: Tensor) -> Tensor:
        return weight.contiguous()

    def _to_parameter_shape(self, weights: Tensor) -> Tensor:
        return weights


class Bias(TrainableLayer):
    """The bias of a dense or convolutional layer."""

    def count_elements(self, batch_size: int) -> int:
        return 0

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.add_(self.weights if inputs.ndim == 3 else self.weights[:, None, None])

    def backward(self, grad: Tensor) -> Tensor:
        return grad

    def _get_gradient_factors(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows = grad.flatten(1, -2)
        return rows.new_ones(len(rows), 1, rows.shape[1]), rows

    def _to_matrix(self, weight: Tensor) -> Tensor:
        return weight[None]

    def _to_parameter_shape(self, weights: Tensor) -> Tensor:
        return weights[:, 0]


@dataclass
class Dense(TrainableLayer):
    """The weight of a linear layer with `features` inputs."""

    features: int

    def count_elements(self, batch_size: int) -> int:
        return (batch_size + self.features) * self.shape[0]

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        return torch.bmm(inputs, self.weights.mT)

    def backward(self, grad: Tensor) -> Tensor:
        return torch.bmm(grad, self.weights)

    def _get_gradient_factors(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad.mT, self._inputs

    def select_form(self, row_count: int) -> TrainableLayer:
        """Return this layer or its factored form, whichever is smaller for `row_count` examples under plain SGD."""
        factored = FactoredDense(self.shape, self.name, row_count * (self.features + self.shape[0]))
        return factored if factored.element_count < self.features * self.shape[0] else self


@dataclass
class FactoredDense(TrainableLayer):
    """A client's weight is the received one minus `lr * grad.T @ inputs`, over all its examples so far.

    With few examples those factors, of `element_count` elements, are smaller than the weight, and all clients share
    one large matrix product.
    """

    element_count: int

    def count_elements(self, batch_size: int) -> int:
        return self.element_count

    def load_weight(self, received: Tensor, client_count: int, row_count: int, lr: float) -> None:
        self.received, self.lr, self._row_count = received, lr, 0
        self._steps, self._inputs = (received.new_empty(client_count, row_count, width) for width in received.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs[:, self._row_count : self._row_count + inputs.shape[1]] = inputs
        return self._multiply(inputs.contiguous(), self.received.T, self._inputs, self._steps)

    def backward_and_step(self, grad: Tensor, needs_input_grad: bool) -> Tensor:
        input_grad = self._multiply(grad, self.received, self._steps, self._inputs) if needs_input_grad else grad
        start, self._row_count = self._row_count, self._row_count + grad.shape[1]
        torch.mul(grad, -self.lr, out=self._steps[:, start : self._row_count])
        return input_grad

    def _multiply(self, rows: Tensor, matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
        result, count = rows @ matrix, self._row_count
        return result.baddbmm_(torch.bmm(rows, left[:, :count].mT), right[:, :count]) if count else result

    def compute_deltas(self) -> Tensor:
        return torch.bmm(self._steps.mT, self._inputs)

    def compute_mean_delta(self, client_weights: Tensor) -> Tensor:
        return self._steps.mul_(client_weights[:, None, None]).flatten(0, 1).T @ self._inputs.flatten(0, 1)
