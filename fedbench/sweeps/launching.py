"""The interface between Hydra and sweeps: directory names, the worker count, and the start and end of jobs."""

import math
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedbench._internal.files import report_full_disk
from fedbench._internal.identity import compute_digest, compute_job_id, is_execution_key
from fedbench._internal.migrations import compute_released_job_id, migrate_config
from fedbench.config import build_option, resolve_config
from fedbench.sweeps.job_registry import JobRegistry
from fedbench.sweeps.leakage import get_objective
from fedbench.sweeps.slots import count_workers
from fedbench.sweeps.worker import run_sweep_job

MAX_NAME_LENGTH = 60  # of the readable part of a directory name


def register_resolvers() -> None:
    """Register the OmegaConf resolvers `sweep_name`, `job_name` and `workers`, which the shipped configs use."""
    # Jobs inherit the resolver's cache, and with it the name computed from the whole sweep's overrides.
    OmegaConf.register_new_resolver("sweep_name", _build_sweep_name, replace=True, use_cache=True)
    OmegaConf.register_new_resolver("job_name", _job_name, replace=True)
    OmegaConf.register_new_resolver("workers", _resolve_worker_count, replace=True)


def run_in_sweep(config: DictConfig, directory: Path, hydra_config: Any) -> float | None:
    """Run one job of a sweep, unless it duplicates another job of the same command.

    Args:
        config: The job's composed config.
        directory: The job's output directory.
        hydra_config: The `hydra` node of the config.

    Returns:
        The objective in a hyperparameter search, where a failed job gets the worst value, and None otherwise.
    """
    registry, direction = JobRegistry.from_hydra_config(hydra_config), hydra_config.sweeper.get("direction")
    with report_full_disk(directory):
        if not (registry.claim_job(directory, hydra_config.job.num) or direction):
            return None
    logging_config: Any = OmegaConf.to_container(hydra_config.job_logging, resolve=True)
    outcome = run_sweep_job(resolve_job_config(config), directory, registry.sweep_directory, logging_config)
    if not outcome and JobRegistry.current:  # a nonzero rank of srun or torchrun
        JobRegistry.current.writes_report = False
    if not (direction and outcome):
        return None
    worst_value = -math.inf if "maximize" in str(direction) else math.inf
    return worst_value if (value := get_objective(outcome, config.objective)) is None else value


def finalize_sweep() -> int:
    """Write the sweep's report if any job started, and return how many of this command's jobs failed."""
    if not ((registry := JobRegistry.current) and registry.directory.exists()):
        return 0
    with closing(registry):
        if not registry.writes_report:
            return 0
        from fedbench.sweeps.report import write_sweep_report

        runs = write_sweep_report(registry.sweep_directory)
        return sum(run.status == "failed" and run.directory in registry for run in runs)


def resolve_job_config(config: DictConfig) -> dict[str, Any]:
    """Return `config` as a dict, resolved if possible, without the overrides of defenses that this job lacks."""
    job_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        values = resolve_config(job_config)
    except OmegaConfBaseException:
        values = OmegaConf.to_container(job_config)  # type: ignore[assignment]
    if isinstance(defenses := values.get("defense"), dict):
        values["defense"] = {
            name: node for name, node in defenses.items() if not isinstance(node, dict) or "_target_" in node
        }
    return values


def _build_sweep_name(task_overrides: ListConfig) -> str:
    texts = map(str, OmegaConf.to_container(task_overrides) or ())
    overrides = [text for text in texts if not is_execution_key(text.lstrip("+~").partition("=")[0])]
    words = [text.partition("=")[2] for text in overrides if "/" not in text]
    return _format_name(words, compute_digest(sorted(overrides)))


def _job_name(*, _root_: DictConfig) -> str:
    values = resolve_job_config(_root_)
    defenses = list(node) if isinstance(node := values.get("defense"), dict) else []
    words = list(map(str, [_root_.hydra.runtime.choices.get("attack"), *defenses, f"seed{values.get('seed')}"]))
    values = migrate_config(values)
    released_name = _format_name(words, compute_released_job_id(values))
    is_stored = Path(_root_.hydra.sweep.dir, released_name).is_dir()
    return released_name if is_stored else _format_name(words, compute_job_id(values))


def _format_name(words: list[str], identity: str) -> str:
    return "-".join([*re.findall(r"\w+(?:\.\w+)*", " ".join(words)[:MAX_NAME_LENGTH]), identity])


def _resolve_worker_count(hardware: DictConfig) -> int:
    return count_workers(build_option("hardware", {"hardware": resolve_config(hardware)}))
