"""The paper's descriptor: an update's representatives, embedded by a network trained on a shadow federation."""

import logging
from collections import defaultdict
from collections.abc import Callable

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize

from fedbench._internal.progress import track_progress
from fedbench.attacks.base import Knowledge
from fedbench.attacks.mgan_ai.config import SiameseConfig, SolverConfig
from fedbench.attacks.mgan_ai.representatives import find_representatives
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.attacks.shadow import FULL_PARTICIPATION, build_shadow_scenario, partition_into_shards, train_shadow
from fedbench.errors import UserError, require_extra
from fedbench.federation.hooks import Adversary
from fedbench.federation.messages import Observation
from fedbench.tasks.classification import predict_logits

POOLED_SIZE = 4  # the small encoder keeps a spatial grid, since a stroke's position matters
PAIRS_PER_STEP, IMAGES_PER_SIDE = 8, 8

log = logging.getLogger(__name__)


class SiameseNetwork(LightningModule):
    """Predicts whether two batches of representatives come from the same client.

    Args:
        shape: An image's channels, height and width.
        client_count: The number of classes of the identification head.
        lr: Adam's learning rate.
        backbone: The hub ID of a timm model. None selects a small convolutional encoder.
    """

    def __init__(self, shape: tuple[int, ...], client_count: int, lr: float, backbone: str | None) -> None:
        super().__init__()
        self.lr = lr
        self.encoder = _load_pretrained_encoder(backbone, shape[0]) if backbone else _build_small_encoder(shape[0])
        width = predict_logits(self.encoder, torch.zeros(1, *shape)).shape[1]
        self.identification = nn.Linear(width, client_count)
        self.verification = nn.Linear(width, 1)

    def forward(self, batches: Tensor) -> Tensor:
        """Return one embedding for each of the `batches`: the mean of its images' features."""
        return self.encoder(batches.flatten(0, 1) * 2 - 1).unflatten(0, batches.shape[:2]).mean(1)

    def training_step(self, left: Tensor, right: Tensor, left_clients: Tensor, right_clients: Tensor) -> Tensor:
        """Return the identification loss plus the verification loss on the pairs of batches `left` and `right`."""
        embeddings = self(torch.cat([left, right]))
        loss = cross_entropy(self.identification(embeddings), torch.cat([left_clients, right_clients]))
        same_logits = self.verification(torch.sub(*embeddings.chunk(2)).square())[:, 0]
        return loss + binary_cross_entropy_with_logits(same_logits, (left_clients == right_clients).float())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr, fused=True)


class SiameseDescriptor:
    """Trains a `SiameseNetwork` on a shadow federation. Calling it with an update returns the update's descriptor.

    Args:
        knowledge: The attacker's knowledge.
        config: The hyperparameters of the network and the shadow federation.
        solver: How to find an update's representatives.
        round_interval: The number of rounds between linked rounds.
    """

    def __init__(self, knowledge: Knowledge, config: SiameseConfig, solver: SolverConfig, round_interval: int) -> None:
        if len(knowledge.public) < config.shadow_clients:
            raise UserError(
                f"attack.linking.siamese.shadow_clients={config.shadow_clients} needs as many public images."
            )
        log.info("Training the Siamese network on a shadow federation")
        self.knowledge, self.config, self.solver = knowledge, config, solver
        self.network = SiameseNetwork(knowledge.shape, config.shadow_clients, config.lr, config.backbone)
        clients = partition_into_shards(knowledge.public, knowledge.public.labels, config.shadow_clients)
        overrides = FULL_PARTICIPATION | {"rounds": (config.shadow_rounds - 1) * round_interval + 1}
        scenario = build_shadow_scenario(knowledge, clients, training_overrides=overrides)
        collector = _RepresentativeCollector(self._find_images, round_interval)
        train_shadow(knowledge, scenario, "shadow federation", adversary=collector)
        self.losses = self._train_network(list(collector.batches.values()))

    def __call__(self, observed: ObservedUpdate) -> Tensor:
        images = self._find_images(observed)
        with torch.no_grad():
            return normalize(self.network.eval()(images[None]))[0]

    def _find_images(self, observed: ObservedUpdate) -> Tensor:
        representatives, _ = find_representatives([observed], self.knowledge, self.solver, self.config.solver_steps)
        return representatives.images if len(representatives) else self.knowledge.public.images[:1]

    def _train_network(self, batches: list[list[Tensor]]) -> list[float]:
        """`batches` holds the representatives by client and round. Return the loss at each step."""
        fabric, client_count = self.knowledge.fabric, len(batches)
        module, optimizer = fabric.setup_module(self.network.train()), self.network.configure_optimizers()

        def sample_images(client: Tensor) -> Tensor:
            images = batches[client][torch.randint(len(batches[client]), ())]
            return images[torch.randint(len(images), (IMAGES_PER_SIDE,))]

        losses, is_different = [], torch.arange(PAIRS_PER_STEP) % 2
        for _ in track_progress(range(self.config.steps), "Siamese network"):
            left = torch.randint(client_count, (PAIRS_PER_STEP,))
            right = (left + is_different * torch.randint(1, client_count, (PAIRS_PER_STEP,))) % client_count
            sides = [torch.stack([sample_images(client) for client in clients]) for clients in (left, right)]
            optimizer.zero_grad()
            loss = module.training_step(*sides, left.to(fabric.device), right.to(fabric.device))
            fabric.backward(loss)
            optimizer.step()
            losses.append(loss.item())
        return losses


class _RepresentativeCollector(Adversary):
    """Applies `find_images` to every shadow client's update, once in `round_interval` rounds."""

    def __init__(self, find_images: Callable[[ObservedUpdate], Tensor], round_interval: int) -> None:
        self.find_images, self.round_interval = find_images, round_interval
        self.batches: dict[int | None, list[Tensor]] = defaultdict(list)

    def watches(self, round: int) -> bool:
        return round % self.round_interval == 0

    def observe(self, observation: Observation) -> None:
        for update in observation.updates:
            self.batches[update.sender].append(self.find_images(ObservedUpdate(observation.weights, update)))


def _build_small_encoder(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(POOLED_SIZE), nn.Flatten())


def _load_pretrained_encoder(name: str, channels: int) -> nn.Module:
    with require_extra("hub", "attack.linking.siamese.backbone"):
        import timm
    try:
        return timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0, in_chans=channels)
    except Exception as error:  # the hub client's errors have no common base class
        raise UserError(f"Could not load the timm model {name} from the hub: {error}") from error
