"""A federation that fedbench trains."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from fedbench._internal.checkpoints import NO_CHECKPOINTS, Checkpoints
from fedbench._internal.random_streams import Streams
from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.findings import Findings
from fedbench.attacks.isolation import RestrictedAdversary, copy_model
from fedbench.attacks.scope import describe_defense
from fedbench.attacks.speaker.findings import SpeakerMembership
from fedbench.attacks.threat_model import ThreatModel
from fedbench.config import Experiment
from fedbench.errors import UserError
from fedbench.evaluation.filters import add_filter_metrics
from fedbench.evaluation.quality import add_quality_metrics
from fedbench.evaluation.scorecard import GroundTruth, Originals, Scorecard
from fedbench.federation.messages import Observation
from fedbench.federation.precision import PrecisionConfig
from fedbench.federation.rounds import Federation
from fedbench.federation.scenario import Scenario
from fedbench.federation.settings import TrainingConfig
from fedbench.federation.training_cache import train_once
from fedbench.models.speech_settings import Whisper
from fedbench.reporting.result import Result
from fedbench.sources.base import ObservationSource
from fedbench.tasks.classification import LabelledImages
from fedbench.tasks.speech import SequenceRecognizer

log = logging.getLogger(__name__)


class SimulationSource(ObservationSource):
    """Partitions the dataset of `experiment` and trains its federation with `recipe`, resuming from `checkpoints`."""

    def __init__(
        self, experiment: Experiment, recipe: TrainingConfig, checkpoints: Checkpoints = NO_CHECKPOINTS
    ) -> None:
        self.experiment, self.checkpoints = experiment, checkpoints
        self.streams, self.fabric = Streams(experiment.seed), experiment.hardware()
        population = experiment.dataset(recipe.clients, experiment.folders, self.streams.numpy("split"))
        if isinstance(model := experiment.model, Whisper):
            population = population.map_examples(model.build_state_loader(experiment.folders.cache, self.fabric.device))
        self.population = population
        self.recipe = recipe.with_client_count(len(population.clients))
        scenario = Scenario(
            clients=population.clients,
            test=population.test,
            build_model=partial(experiment.model, population.shape, population.classes),
            task=population.task,
            recipe=self.recipe,
            streams=self.streams.child("federation"),
            defenses=experiment.defenses,
            protected=population.victim,
            arithmetic=PrecisionConfig(experiment.hardware.precision == "bfloat16", experiment.hardware.compile),
        )
        self.federation = Federation(scenario, self.fabric)

    def get_available_knowledge(self) -> Knowledge:
        population = self.population
        return Knowledge(
            public=population.public.to(self.fabric.device),
            classes=population.classes,
            build_model=self.federation.scenario.build_model,
            task=population.task,
            recipe=self.recipe,
            victim=None if self.recipe.anonymous else population.victim,
            sees_updates=not self.federation.aggregator.hides_updates,
            streams=self.streams.child("attack"),
            fabric=self.fabric,
            cache=self.experiment.folders.cache,
            defenses=self.experiment.defenses,
            target_samples=population.target_samples,
            checkpoints=self.checkpoints,
        )

    def attach_attack(self, attack: Attack, threat_model: ThreatModel) -> None:
        self.attack = attack
        has_role = threat_model.observes_updates or threat_model.routes_models or threat_model.controls_clients
        self._uses_cache = attack.only_queries and not has_role
        if not self._uses_cache:
            self.federation.adversary = RestrictedAdversary(attack, threat_model)
        if not attack.poisons:
            return
        if self.recipe.rounds and not len(self.population.test):
            raise UserError(
                "A backdoor is evaluated on test examples, and the dataset has none. Set dataset.test_samples, or for "
                "your own files dataset.test_share=0.2. To try only a data filter, set fl.rounds=0."
            )
        self.federation.set_client_data(attack.poison(self.population.clients))

    def iter_observations(self) -> Iterator[Observation]:
        log.info("Training %d clients for %d rounds on %s", self.recipe.clients, self.recipe.rounds, self.fabric.device)
        if self._uses_cache:
            self._train_once(self.federation, "rounds")
        else:
            yield from self.federation.iter_training("rounds", self.checkpoints.of("rounds", self.fabric.device))

    def get_target_model(self) -> nn.Module:
        return copy_model(self.federation.model)

    def get_ground_truth(self) -> GroundTruth:
        federation = self.federation
        return GroundTruth(
            population=self.population,
            senders=federation.senders,
            streams=self.streams.child("scoring"),
            cache=self.experiment.folders.cache,
            originals=self._get_originals,
            history=federation.history,
            undefended=self._train_undefended if federation.defenses else None,
            scope=self.attack.declare_scope(list(map(describe_defense, federation.defenses))),
            model=federation.model,
        )

    def build_result(self, card: Scorecard, findings: Findings) -> Result:
        federation, population = self.federation, self.population
        card = add_filter_metrics(card, federation.screening, findings, population)
        seconds, baseline = card.seconds | {"training": federation.seconds}, None
        if self.recipe.rounds and (federation.adversary.interferes or self.attack.interferes or federation.defenses):
            log.info("Training the same federation with no attack and no defense, to measure the cost")
            scenario = replace(federation.scenario, clients=population.clients, defenses=())
            baseline = self._train_once(Federation(scenario, self.fabric), "undisturbed")
            seconds |= {"training_undisturbed": baseline.seconds, "added": federation.seconds - baseline.seconds}
        card = add_quality_metrics(card, federation, baseline, population)
        if isinstance(self.experiment.model, Whisper) and self.experiment.model.save:
            card = replace(card, model_files=_export_recognizers(federation.model, findings))
        return Result(card, federation.history, seconds, population.credit, federation.guarantees())

    def _train_once(self, federation: Federation, label: str) -> Federation:
        cache, interval = self.experiment.folders.cache, self.experiment.hardware.checkpoint_seconds
        return train_once(federation, cache, label, interval, self.checkpoints.of(label, self.fabric.device))

    def _train_undefended(self) -> nn.Module:
        log.info("Training the same federation with no defense")
        scenario = replace(self.federation.scenario, defenses=())
        return self._train_once(Federation(scenario, self.fabric), "undefended").model

    def _get_originals(self, round: int, index: int) -> Originals:
        clients = self.federation.sources[round][index]
        data = LabelledImages.join([self.federation.trained_on(round, client) for client in clients])
        return Originals(data.images, data.labels)


def _export_recognizers(target: nn.Module, findings: Findings) -> dict[Path, bytes]:
    shadows = findings.shadow_models if isinstance(findings, SpeakerMembership) else ()
    models = {"target": target} | {f"shadow-{number}": model for number, model in enumerate(shadows, 1)}
    return {
        Path(name, file_name): content
        for name, model in models.items()
        if isinstance(model, SequenceRecognizer)
        for file_name, content in model.export_files().items()
    }
