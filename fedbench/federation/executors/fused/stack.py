"""Training a stack: clients that received the same weights and take the same number of steps, in batched kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedbench.federation.client import ClientResult, ClientTask
from fedbench.federation.executors.fused.convolutions import Convolution
from fedbench.federation.executors.fused.layers import Layer, to_map_layout
from fedbench.federation.executors.fused.tracing import Chain
from fedbench.federation.executors.fused.trainable_layers import Dense, TrainableLayer
from fedbench.federation.local_training import BASIC_OPTIONS, LocalTraining
from fedbench.federation.messages import Update, Weights
from fedbench.tasks.classification import LabelledImages


def build_layers(chain: Chain, local: LocalTraining, sample_count: int) -> list[Layer]:
    """Return copies of the layers of `chain`, each in its fastest form for `local` on `sample_count` examples."""
    may_factor = local.uses_only(BASIC_OPTIONS)

    def select_form(layer: Layer) -> Layer:
        if isinstance(layer, Dense) and may_factor:
            return layer.select_form(sample_count * local.epochs)
        return layer.select_form(local.get_batch_size(sample_count)) if isinstance(layer, Convolution) else layer

    return [select_form(replace(layer)) for layer in chain.layers]


@torch.no_grad()
def train_stack(
    chain: Chain, local: LocalTraining, tasks: Sequence[ClientTask], lr: float, merge: bool
) -> list[ClientResult]:
    """Train `chain` by `local` at the rate `lr`. Return the result of each of `tasks` or, if `merge`, their mean."""
    sizes = [len(task.data) for task in tasks]
    layers, received = build_layers(chain, local, max(sizes)), tasks[0].weights
    trainable = [layer for layer in layers if isinstance(layer, TrainableLayer)]
    is_in_place = local.uses_only(BASIC_OPTIONS)  # the step is then part of the product that gives the gradient
    for layer in trainable:
        layer.load_weight(received[layer.name], len(tasks), max(sizes) * local.epochs, lr if is_in_place else 0)
    optimizer = None if is_in_place else local.build_optimizer([layer.weights for layer in trainable], lr)

    data, losses = LabelledImages.join([task.data for task in tasks]), []
    for indices, loss_weights in _iter_stacked_batches(local, tasks):
        batch = data.images.index_select(0, indices.flatten())
        for operation, constant in chain.scaling:
            batch = operation(batch, constant)
        inputs = to_map_layout(batch.unflatten(0, indices.shape))
        losses.append(_run_step(layers, inputs, data.labels[indices], loss_weights.to(batch)))
        if optimizer:
            optimizer.step()
    mean_losses = torch.stack(losses).mean(0).tolist()

    if merge:
        client_weights = data.images.new_tensor(sizes) / sum(sizes)
        delta = _copy_like({layer.name: layer.compute_mean_delta(client_weights) for layer in trainable}, received)
        return [ClientResult(Update(delta, {}, sum(sizes), contributors=len(sizes)), mean_losses)]
    stacked = {layer.name: layer.compute_deltas() for layer in trainable}
    deltas = ({name: value[index] for name, value in stacked.items()} for index in range(len(tasks)))
    return [
        ClientResult(Update(_copy_like(delta, received), {}, len(task.data), task.client), [loss])
        for delta, task, loss in zip(deltas, tasks, mean_losses, strict=True)
    ]


def _iter_stacked_batches(local: LocalTraining, tasks: Sequence[ClientTask]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield indices into the joined data and their loss weights, both clients x batch size. Padding has weight 0."""
    sizes = torch.tensor([len(task.data) for task in tasks])
    max_size, device = int(sizes.max()), tasks[0].data.labels.device
    orders = torch.stack([_draw_orders(local, task, max_size) for task in tasks], 1)
    orders += (sizes.cumsum(0) - sizes)[:, None]
    is_example = (torch.arange(max_size) < sizes[:, None]).to(device)
    loss_weights = [mask.double() / mask.sum(1, keepdim=True) for mask in local.iter_batches([is_example])]
    return zip(local.iter_batches(orders.to(device)), cycle(loss_weights))


def _draw_orders(local: LocalTraining, task: ClientTask, length: int) -> Tensor:
    """Return the orders that the sequential executor would draw, padded to `length`."""
    generator, count = torch.Generator().manual_seed(task.streams.child(*task.stream_name).seed), len(task.data)
    orders = torch.stack(list(local.iter_orders(count, generator)))
    return pad(orders, (0, length - count)) if count < length else orders


def _run_step(layers: Sequence[Layer], values: Tensor, labels: Tensor, loss_weights: Tensor) -> Tensor:
    """Run the forward and backward pass of cross-entropy, and return each client's loss."""
    for layer in layers:
        values = layer.forward(values)
    log_probabilities, labels = values.log_softmax(2), labels[..., None]
    losses = torch.linalg.vecdot(log_probabilities.gather(2, labels)[..., 0], -loss_weights)
    grad = log_probabilities.exp_().scatter_add_(2, labels, values.new_full(labels.shape, -1))
    grad.mul_(loss_weights[..., None])
    first = next(index for index, layer in enumerate(layers) if isinstance(layer, TrainableLayer))
    for layer in reversed(layers[first:]):
        if isinstance(layer, TrainableLayer):
            grad = layer.backward_and_step(grad, needs_input_grad=layer is not layers[first])
        else:
            grad = layer.backward(grad)
    return losses


def _copy_like(delta: Weights, received: Weights) -> Weights:
    """Copy `delta` out of the stack's memory, in the order and memory layout of `received`."""
    return {name: torch.empty_like(value).copy_(delta[name]) for name, value in received.items()}
