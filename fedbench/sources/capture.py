"""An update captured from the user's own training. Nothing is trained, and the attack gets a single observation."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from fedbench._internal.checkpoints import Checkpoints
from fedbench._internal.random_streams import Streams
from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.findings import Findings
from fedbench.attacks.scope import Scope
from fedbench.attacks.threat_model import ThreatModel
from fedbench.captures.description import InputDescription, read_description
from fedbench.captures.naming import format_names
from fedbench.captures.reader import UnsentLayers, read_capture
from fedbench.captures.settings import Capture
from fedbench.config import Experiment
from fedbench.data.pictures import fit_images, read_images
from fedbench.data.population import Population
from fedbench.data.settings import Photos
from fedbench.errors import IncompatibleOptionsError, UserError
from fedbench.evaluation.scorecard import GroundTruth, Originals, Scorecard
from fedbench.federation.messages import Observation, Weights
from fedbench.models.normalization import NormalizedModel
from fedbench.models.settings import Network
from fedbench.models.validation import validate_classifier
from fedbench.reporting.result import Result
from fedbench.sources.base import ObservationSource
from fedbench.tasks.classification import LabelledImages

CAPTURE_SCOPE = Scope(limitation="a capture is a single update, which gives no confidence interval")

log = logging.getLogger(__name__)


class CaptureSource(ObservationSource):
    """Reads the capture that `capture` names, for the model and public dataset of `experiment`."""

    def __init__(self, experiment: Experiment, capture: Capture, checkpoints: Checkpoints) -> None:
        if not capture.path:
            raise UserError("fl=capture needs fl.path=DIR, the directory that holds capture.yaml.")
        if experiment.defenses:
            raise IncompatibleOptionsError(
                "A capture holds the update as it was sent, and the attack estimates its defense. Drop defense=."
            )
        self.experiment, self.checkpoints = experiment, checkpoints
        self.streams, self.fabric = Streams(experiment.seed), experiment.hardware()
        directory = Path(capture.path).expanduser()
        model_input = read_description(directory).input
        self.population = _load_public_data(experiment, model_input, self.streams)
        network = self._build_network()
        self.unsent_layers = UnsentLayers(network, self.streams.torch("rebuild")(self._build_network))
        self.recipe, self.weights, self.update = read_capture(directory, network, self.unsent_layers)
        self.model = NormalizedModel(network, model_input.mean, model_input.std)
        validate_classifier(self.model, self.population.shape, classes=2, remedy="Check input.shape in capture.yaml.")
        self.originals = _read_originals(capture, model_input, self.update.samples)

    def get_available_knowledge(self) -> Knowledge:
        return Knowledge(
            public=self.population.public.to(self.fabric.device),
            classes=self.population.classes,
            build_model=partial(copy.deepcopy, self.model),
            task=self.population.task,
            recipe=self.recipe,
            victim=self.update.sender,
            sees_updates=True,
            streams=self.streams.child("attack"),
            fabric=self.fabric,
            cache=self.experiment.folders.cache,
            checkpoints=self.checkpoints,
        )

    def attach_attack(self, attack: Attack, threat_model: ThreatModel) -> None:
        if not attack.takes_captures:
            raise IncompatibleOptionsError("This attack needs a federation. On a capture, use attack=inversion.")

    def iter_observations(self) -> Iterator[Observation]:
        def add_prefix(tensors: Weights) -> Weights:
            return {f"network.{name}": value.to(self.fabric.device) for name, value in tensors.items()}

        update = replace(self.update, delta=add_prefix(self.update.delta), buffers=add_prefix(self.update.buffers))
        yield Observation(0, add_prefix(self.weights), [update], frozenset({0}))

    def get_target_model(self) -> nn.Module:
        return self.model  # the evaluation does not use it

    def get_ground_truth(self) -> GroundTruth:
        streams, cache = self.streams.child("scoring"), self.experiment.folders.cache
        return GroundTruth(self.population, {}, streams, cache, lambda *_: self.originals, scope=CAPTURE_SCOPE)

    def build_result(self, card: Scorecard, findings: Findings) -> Result:
        if names := self.unsent_layers.assumed_names:
            assumption = (
                f"The capture has no values for {format_names(names)}, so the model's own were used. "
                "If the client's differ, the attack is weaker than it could be."
            )
            card = replace(card, sentence=f"{card.sentence} {assumption}")
        return Result(card, [], card.seconds, self.population.credit)

    def _build_network(self) -> nn.Module:
        """Build the network without fedbench's normalization, since the capture states its own."""
        model = self.experiment.model
        build = model.build_network if isinstance(model, Network) else model
        return build(self.population.shape, self.population.classes).float()


def _load_public_data(experiment: Experiment, model_input: InputDescription, streams: Streams) -> Population:
    """Return the dataset at the capture's shape, without clients."""
    (channels, height, width), dataset = model_input.shape, experiment.dataset
    if isinstance(dataset, Photos):
        dataset = dataset.model_copy(update={"size": max(height, width), "samples_per_client": 1, "partition": "iid"})
    population = dataset(2, experiment.folders, streams.numpy("split"))
    if population.shape[0] < channels:
        log.warning("The public images are grayscale and the client's are not. Set dataset= to similar images.")
    public, test = (
        LabelledImages(fit_images(part.images, (channels, height, width)), part.labels)
        for part in (population.public, population.test)
    )
    return replace(population, clients=[], public=public, test=test, trait=None)


def _read_originals(capture: Capture, model_input: InputDescription, sample_count: int) -> Originals | None:
    if not capture.truth:
        return None
    channels, height, width = model_input.shape
    images = read_images(Path(capture.truth).expanduser(), (channels, height, width))
    if len(images) != sample_count:
        raise UserError(f"fl.truth={capture.truth} holds {len(images)} images, but local.samples is {sample_count}.")
    return Originals(images, labels=None)
