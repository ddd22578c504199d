"""One run, from data to result. Every source and every attack takes this path."""

import logging
import time
from dataclasses import replace

from fedbench._internal.checkpoints import NO_CHECKPOINTS, Checkpoints
from fedbench._internal.random_streams import Streams
from fedbench.attacks.isolation import build_attack
from fedbench.captures.settings import Capture
from fedbench.config import Experiment
from fedbench.evaluation.evaluator import get_evaluator
from fedbench.evaluation.pipeline import evaluate_attack
from fedbench.evaluation.scorecard import OutputSaver, discard_output
from fedbench.federation.executors.process_group import start_worker_pool
from fedbench.reporting.result import Result
from fedbench.services.settings import Deployed
from fedbench.sources.base import ObservationSource
from fedbench.sources.capture import CaptureSource
from fedbench.sources.simulation import SimulationSource

log = logging.getLogger(__name__)


def run_experiment(
    experiment: Experiment, checkpoints: Checkpoints = NO_CHECKPOINTS, save_output: OutputSaver = discard_output
) -> Result:
    """Run an experiment without writing a run directory.

    Args:
        experiment: The typed config, from `fedbench.config.build_experiment`.
        checkpoints: Where the run saves its progress and resumes from.
        save_output: Gets what the attack produced before it is evaluated.
    """
    # Attacks name their own random streams. This one serves any code that names none.
    with start_worker_pool(experiment.hardware), Streams(experiment.seed).torch("unnamed"):
        start_time = time.perf_counter()
        source = _open_source(experiment, checkpoints, save_output)
        attack, threat_model = build_attack(experiment.attack, source.get_available_knowledge())
        source.attach_attack(attack, threat_model)
        for observation in source.iter_observations():
            attack.observe(observation)
        findings = attack.conclude(source.get_target_model())
        findings = get_evaluator(findings).save_unscored(findings, save_output)
        log.info("Evaluating")
        card = evaluate_attack(findings, source.get_ground_truth())
        result = source.build_result(card, findings)
    seconds = result.seconds | {"total": time.perf_counter() - start_time}
    return replace(result, seconds=seconds, threat_model=threat_model if card.verdict else None)


def _open_source(experiment: Experiment, checkpoints: Checkpoints, save_output: OutputSaver) -> ObservationSource:
    if isinstance(experiment.fl, Capture):
        return CaptureSource(experiment, experiment.fl, checkpoints)
    if isinstance(experiment.fl, Deployed):
        from fedbench.sources.deployed import DeployedSource  # the audio libraries are slow to import

        return DeployedSource(experiment, experiment.fl, save_output)
    return SimulationSource(experiment, experiment.fl, checkpoints)
