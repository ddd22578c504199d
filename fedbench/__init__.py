"""What federated learning gives away or lets in, and what stopping it costs.

Everything that a script or a plug-in needs can be imported from here. Each name is imported when it is first used,
so importing `fedbench` does not load torch.
"""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedbench._internal.files import Folders
    from fedbench._internal.random_streams import Streams
    from fedbench.api import run, sweep
    from fedbench.attacks.base import Attack, Knowledge
    from fedbench.attacks.findings import (
        Backdoor,
        Failure,
        Findings,
        ImageBackdoor,
        Planted,
        Reconstruction,
        TextBackdoor,
    )
    from fedbench.attacks.inversion.case import Case, Recovery
    from fedbench.attacks.inversion.labels import infer_labels
    from fedbench.attacks.inversion.settings import Inverting
    from fedbench.attacks.membership.findings import Membership, MembershipScores
    from fedbench.attacks.scope import DefenseDescription, Scope
    from fedbench.attacks.threat_model import ThreatModel
    from fedbench.captures.writer import capture, write_capture
    from fedbench.config import build_experiment, compose
    from fedbench.data.album import Album, split_three_ways
    from fedbench.data.pictures import fit_images
    from fedbench.data.population import Population
    from fedbench.data.settings import Photos
    from fedbench.defenses.privacy.accountant import GaussianEvent, PrivacyAccountant
    from fedbench.errors import IncompatibleOptionsError, UserError
    from fedbench.evaluation.evaluator import Evaluator
    from fedbench.evaluation.figures import Plot, Series, Table
    from fedbench.evaluation.metric import Metric, estimate_mean, estimate_rate
    from fedbench.evaluation.metric_specs import MetricSpec
    from fedbench.evaluation.quality import QualityEvaluator
    from fedbench.evaluation.scorecard import Gallery, GroundTruth, Scorecard
    from fedbench.experiment import run_experiment
    from fedbench.federation.aggregation import Aggregator
    from fedbench.federation.algorithms.base import AlgorithmWrapper, FederatedAlgorithm
    from fedbench.federation.algorithms.fedavg import FedAvg
    from fedbench.federation.client import ClientTask
    from fedbench.federation.executors.base import ClientExecutor
    from fedbench.federation.hooks import Adversary, Defense, Deployment, Guarantee, Route, Selection
    from fedbench.federation.local_training import LocalTraining
    from fedbench.federation.messages import Observation, Update
    from fedbench.federation.rounds import Federation
    from fedbench.federation.scenario import Scenario
    from fedbench.federation.settings import TrainingConfig
    from fedbench.job import run_job
    from fedbench.reporting.result import Result
    from fedbench.settings import Settings
    from fedbench.sources.base import ObservationSource
    from fedbench.tasks.base import Examples, Task
    from fedbench.tasks.classification import Classification, LabelledImages

__all__ = [
    "Adversary",
    "Aggregator",
    "Album",
    "AlgorithmWrapper",
    "Attack",
    "Backdoor",
    "Case",
    "Classification",
    "ClientExecutor",
    "ClientTask",
    "Defense",
    "DefenseDescription",
    "Deployment",
    "Evaluator",
    "Examples",
    "Failure",
    "FedAvg",
    "FederatedAlgorithm",
    "Federation",
    "Findings",
    "Folders",
    "Gallery",
    "GaussianEvent",
    "GroundTruth",
    "Guarantee",
    "ImageBackdoor",
    "IncompatibleOptionsError",
    "Inverting",
    "Knowledge",
    "LabelledImages",
    "LocalTraining",
    "Membership",
    "MembershipScores",
    "Metric",
    "MetricSpec",
    "Observation",
    "ObservationSource",
    "Photos",
    "Planted",
    "Plot",
    "Population",
    "PrivacyAccountant",
    "QualityEvaluator",
    "Reconstruction",
    "Recovery",
    "Result",
    "Route",
    "Scenario",
    "Scope",
    "Scorecard",
    "Selection",
    "Series",
    "Settings",
    "Streams",
    "Table",
    "Task",
    "TextBackdoor",
    "ThreatModel",
    "TrainingConfig",
    "Update",
    "UserError",
    "build_experiment",
    "capture",
    "compose",
    "estimate_mean",
    "estimate_rate",
    "fit_images",
    "infer_labels",
    "run",
    "run_experiment",
    "run_job",
    "split_three_ways",
    "sweep",
    "write_capture",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_find_defining_modules()[name]), name)


def __dir__() -> list[str]:
    return __all__


@cache
def _find_defining_modules() -> dict[str, str]:
    """Return the module of each public name, from the imports above, which type checkers and editors read too."""
    imports = (node for node in ast.walk(ast.parse(Path(__file__).read_bytes())) if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}
