"""The input and the output of an inversion solver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedbench.attacks.base import Knowledge
from fedbench.attacks.findings import Curves
from fedbench.attacks.inversion.defense_estimation import estimate_defense, remove_weight_decay
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.errors import UserError
from fedbench.federation.messages import Weights, get_trainable_parameters
from fedbench.gradients.capturing_model import CapturingModel, Gradients
from fedbench.gradients.factored_layers import LayerCapture
from fedbench.gradients.inner_products import TargetGradient
from fedbench.gradients.replay import replay_training
from fedbench.tasks.classification import LabelledImages

MAX_PROBE_VALUES = 200_000  # pixel values in all probe images together
MIN_PROBE_COUNT, MAX_PROBE_COUNT = 4, 64


@dataclass(frozen=True)
class Recovery:
    """A solver's result for one update.

    Attributes:
        data: The reconstructed images, in [0, 1], and their labels.
        method: A short description of how they were found or, if `failed`, the reason for the failure.
        curves: Named series to plot in the report, such as the loss at each step.
        failed: Whether the solver produced no reconstruction.
        orders: The order of the images in each local epoch, if the solver searched for it.
    """

    data: LabelledImages
    method: str
    curves: Curves = field(default_factory=dict)
    failed: bool = False
    orders: Tensor | None = None


class Case:
    """One update to invert, and everything that can be estimated from it before a search.

    Args:
        observed: The update and the weights that it started from.
        knowledge: What the attacker knows.
        max_images: The maximum number of images to reconstruct.

    Attributes:
        count: The number of images to reconstruct.
        recipe: The local training to replay. It is a single step if `count` is not one client's sample count.
        step_count: The number of local steps in `recipe`.
        global_model: The model that the client received.
        model: The model at the midpoint of local training, where several steps are approximated by one.
        gradient: The mean gradient that the update implies, without weight decay.
        defense: The defense estimated from `gradient`.
        probes: Public images that are used to measure how the model responds.
        mean_prediction: The mean class probabilities on `probes`.
        prediction_std: The largest standard deviation of a class probability on `probes`.
        head_name: The weight of the class head or, if the update lacks it, of the last layer in the update.
        has_class_head: Whether `head_name` produces the class logits.
        head_bias: The gradient of the class head's bias, if the update has it.
        probe_features: The input of the head for each of `probes`.
        normalization_names: The weights of the batch normalization layers.
    """

    def __init__(self, observed: ObservedUpdate, knowledge: Knowledge, max_images: int) -> None:
        self.observed, self.knowledge = observed, knowledge
        self.count = min(observed.update.samples, max_images)
        self.recipe = knowledge.recipe
        if self.count != observed.samples_per_client:
            self.recipe = self.recipe.model_copy(update={"local_epochs": 1, "batch_size": None})
        self.step_count = self.recipe.count_steps(self.count)
        public = knowledge.public.images
        probe_count = min(max(MAX_PROBE_VALUES // public[0].numel(), MIN_PROBE_COUNT), MAX_PROBE_COUNT)
        self.probes = public[torch.arange(probe_count) % len(public)]

        self.global_model = midpoint = self._configure_model(observed.build_model(knowledge, 0))
        if knowledge.recipe.count_steps(observed.samples_per_client) != 1:
            midpoint = self._configure_model(observed.build_midpoint_model(knowledge))
        self.model = CapturingModel(midpoint, self.probes[:2])
        logits, layers = self.model(self.probes[None])
        prediction_stds, self.mean_prediction = torch.std_mean(logits.detach().softmax(1), dim=0)
        self.prediction_std = prediction_stds.max().item()
        self.normalization_names = {layer.weight_name for layer in layers if layer.normalization}

        head = _find_head(layers, observed.update.delta, logits.shape[1])
        self.head_name, self.probe_features = head.weight_name, _pool_inputs(head, probe_count)
        self.has_class_head = len(observed.update.delta[self.head_name]) == logits.shape[1]
        weights = get_trainable_parameters(midpoint)
        self.gradient = remove_weight_decay(observed.compute_gradient(knowledge), weights, self.head_name)
        self.head_bias = self.gradient.get(head.bias_name or "") if self.has_class_head else None
        inactive = max((batch == 0).all(0).float().mean().item() for batch in self.probe_features.split(self.count))
        self.defense = estimate_defense(
            self.gradient,
            self.head_name,
            max_inactive_fraction=1.1 * inactive,
            step_size=observed.get_step_size(knowledge),
            feeds_softmax=_feeds_softmax(head, logits),
        )

    @property
    def is_usable(self) -> bool:
        """Whether the update is finite and not all zero."""
        return bool(0 < self.target.squared_norms.sum() < torch.inf)

    @cached_property
    def target(self) -> TargetGradient:
        """The observed gradient, with the estimated defense to apply to candidates."""
        return TargetGradient(self.gradient, self.defense.get_masks(self.gradient), self.defense.clipping)

    def replay_training(self, data: LabelledImages, orders: Tensor | None = None) -> Weights:
        """Return the mean gradient of local training on `data`, visited in `orders`, one row per epoch."""
        return replay_training(self.global_model, self.recipe, data, orders)

    def mismatch(self, data: LabelledImages, orders: Tensor | None = None) -> Tensor:
        """Return the fraction of the update that local training on `data` leaves unexplained, up to scale.

        It is differentiable in the images. It is averaged over weight tensors, so that the largest does not dominate.

        Args:
            data: The candidate images and labels.
            orders: The order of the images in each local epoch. By default, the order of `data`.
        """
        candidate: Gradients = {name: value[None] for name, value in self.replay_training(data, orders).items()}
        cosines = self.target.compute_cosines(self.target.compute_inner_products(candidate))[0]
        is_counted = (self.target.squared_norms > 0) & cosines.new_tensor(self.target.is_weight).bool()
        return 1 - cosines.nan_to_num(0.0).clamp(0, 1)[is_counted].square().sum() / is_counted.sum().clamp_min(1)

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the head's input for each of `images`, on the CPU."""
        # In train mode, batch normalization needs other images in the batch.
        padding = self.probes[: MIN_PROBE_COUNT * (self.recipe.mode == "train")]
        passes = (self.model(torch.cat([image[None], padding])[None])[1] for image in images.to(padding.device))
        heads = (next(layer for layer in layers if layer.weight_name == self.head_name) for layers in passes)
        return torch.stack([_pool_inputs(head, 1 + len(padding))[0] for head in heads]).cpu()

    def _configure_model(self, model: nn.Module) -> nn.Module:
        """Set the client's modes. Dropout stays off: its masks are unknown, and their mean is the best estimate."""
        for layer in model.eval().modules():
            if isinstance(layer, _BatchNorm):
                layer.train(self.recipe.mode == "train")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in self.observed.update.delta)
        return model


def _find_head(layers: list[LayerCapture], delta: Weights, class_count: int) -> LayerCapture:
    """Return the layer that produces the logits or, if `delta` lacks it, the last layer that `delta` has."""
    sent = [layer for layer in reversed(layers) if not layer.normalization and layer.weight_name in delta]
    if not sent:
        raise UserError("Gradient inversion needs the update of a dense or convolutional layer, and there is none.")
    return next((layer for layer in sent if len(delta[layer.weight_name]) == class_count), sent[0])


def _feeds_softmax(head: LayerCapture, logits: Tensor) -> bool:
    """Whether the gradient at the output of `head` sums to zero, which a ReLU after it would prevent."""
    other_class = min(1, logits.shape[1] - 1)  # a model with one class has no other, and its update is empty
    (errors,) = torch.autograd.grad((logits[:, 0] - logits[:, other_class]).sum(), [head.output])
    errors = head.to_rows(errors, 1)
    return bool(errors.sum(-1).norm() < 1e-3 * errors.norm())


def _pool_inputs(layer: LayerCapture, image_count: int) -> Tensor:
    return layer.get_input_rows(image_count).detach().mean(1)


Solver = Callable[[Case], Recovery]
