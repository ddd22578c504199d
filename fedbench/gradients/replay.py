"""A client's local training as a differentiable function of its images."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from fedbench.federation.local_training import REPLAYABLE_OPTIONS
from fedbench.federation.messages import Weights, clone_weights, get_trainable_parameters
from fedbench.federation.settings import TrainingConfig
from fedbench.tasks.classification import LabelledImages


def replay_training(
    model: nn.Module, recipe: TrainingConfig, data: LabelledImages, orders: Tensor | None = None
) -> Weights:
    """Return the negated update of a client, divided by the effective step size so that it is on a gradient's scale.

    Args:
        model: The model that the client received. It is not modified.
        recipe: The training config. Options outside `REPLAYABLE_OPTIONS` raise a ValueError.
        data: The client's examples. The result is differentiable if their images require a gradient.
        orders: Each epoch's order of the examples, one per row. By default, the stored order.
    """
    local, sample_count, is_differentiable = recipe.build_algorithm().local, len(data), data.images.requires_grad
    if not local.uses_only(REPLAYABLE_OPTIONS):
        raise ValueError(f"replay_training supports only the options {sorted(REPLAYABLE_OPTIONS)}, but got {local}")
    orders = torch.arange(sample_count).expand(local.epochs, -1) if orders is None else orders
    batches = [data[indices] for indices in local.iter_batches(orders)]
    received, buffers = get_trainable_parameters(model), clone_weights(dict(model.named_buffers()))
    # Summing the steps separately from the weights avoids the cancellation error of a final subtraction.
    weights, zero = received, data.images.new_zeros(())
    descent, velocity = dict.fromkeys(received, zero), dict.fromkeys(received, zero)
    for step, batch in enumerate(batches):
        with torch.enable_grad():
            if step:
                weights = {name: value - descent[name] for name, value in received.items()}
            loss = cross_entropy(functional_call(model, weights | buffers, batch.images), batch.labels)
        gradients = torch.autograd.grad(
            loss, list(weights.values()), create_graph=is_differentiable, materialize_grads=True
        )
        if len(batches) == 1:
            return dict(zip(received, gradients, strict=True))
        for name, gradient in zip(received, gradients, strict=True):
            descent[name], velocity[name] = local.compute_sgd_step(gradient, descent[name], velocity[name])
    step_size = local.get_effective_step_size(sample_count)
    return {name: value / step_size for name, value in descent.items()}
