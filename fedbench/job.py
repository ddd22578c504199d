"""One job: check a config, run it, and write its files."""

import logging
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from fedbench._internal.files import report_full_disk
from fedbench._internal.identity import apply_resolved_settings, compute_job_id
from fedbench._internal.inputs import MANIFEST_NAME, JobInputs, find_named_paths, has_same_inputs, stamp_named_files
from fedbench._internal.migrations import migrate_checkpoints, migrate_config
from fedbench._internal.progress import log_progress
from fedbench._internal.provenance import collect_provenance
from fedbench._internal.user_code import UserCodeTracker
from fedbench.config import Experiment, build_experiment, build_option, resolve_config
from fedbench.errors import UserError
from fedbench.reporting.result_file import check_reserved_names, write_failure, write_result

if TYPE_CHECKING:
    from fedbench.reporting.result import Result

CHECKPOINTS = ".fedbench-checkpoints"

log = logging.getLogger(__name__)


def run_job(config: DictConfig | dict[str, Any], folder: Path | str, sweep: Path | None = None) -> Result:
    """Run `config`, resuming from its checkpoints in `folder`, and write the result there.

    A job that fails records the error in its `result.json`, and raises it.

    Args:
        config: The composed config.
        folder: The output directory.
        sweep: The directory of the sweep that the job belongs to, if any.
    """
    directory, values = Path(folder), migrate_config(resolve_config(config))
    _check_output_directory(directory, values)
    if not sweep:  # a sweep names its jobs' directories itself
        check_reserved_names(directory, find_named_paths(values))
    try:
        with report_full_disk(directory), log_progress(directory.name if sweep else "The job"):
            result = _run_and_write(values, directory, sweep)
    except Exception as error:
        log.debug("The job failed", exc_info=True)
        if not sweep:  # whose worker records it
            write_failure(directory, error, values)
        raise
    shutil.rmtree(directory / CHECKPOINTS, ignore_errors=True)
    return result


def _check_output_directory(directory: Path, config: dict[str, Any]) -> None:
    source = dataset.get("path") if isinstance(dataset := config.get("dataset"), dict) else None
    path = Path(source).expanduser().resolve() if isinstance(source, str) else None
    if path and (path == directory.resolve() or path.is_relative_to((directory / "kept").resolve())):
        raise UserError(
            f"The results would land among the dataset's files in {directory}. Choose another hydra.run.dir."
        )


def _run_and_write(config: dict[str, Any], directory: Path, sweep: Path | None) -> Result:
    stamp = stamp_named_files(config, sweep or directory)
    checkpoint_directory = directory / CHECKPOINTS / f"{compute_job_id(config)}-{stamp}"
    migrate_checkpoints(checkpoint_directory, config, stamp)
    with ExitStack() as stack:
        provenance, user_code = stack.enter_context(collect_provenance()), UserCodeTracker(config)
        stack.enter_context(user_code.observe())
        inputs = JobInputs(config, sweep or directory, provenance, user_code)
        if not sweep:
            build_experiment(config)  # a mistyped setting should not wait for the imports below
        track = None
        if (logger := build_option("logger", config)).enabled:
            from fedbench.reporting.tracking import open_wandb_run

            track = stack.enter_context(open_wandb_run(logger, config, directory, sweep.name if sweep else None))
        result = _run_experiment(build_experiment(config), inputs, directory, checkpoint_directory)

        from fedbench.reporting.run_files import write_run_files

        used_config = apply_resolved_settings(config, provenance.resolved_settings)
        result = write_run_files(directory, result.add_provenance(provenance), used_config, inputs.resolve_files())
        if track:
            track(result)
        if sweep:
            inputs.write_manifest(directory)
        write_result(directory, result, used_config, stamp)  # last, as it marks the job finished
    return result


def _run_experiment(experiment: Experiment, inputs: JobInputs, directory: Path, checkpoint_directory: Path) -> Result:
    from fedbench._internal.checkpoints import Checkpoints, before_save_hook
    from fedbench.experiment import run_experiment
    from fedbench.reporting.run_files import write_unscored_output

    has_manifest = (checkpoint_directory / MANIFEST_NAME).exists()
    if has_manifest and not has_same_inputs(checkpoint_directory, inputs.output_directory):
        log.info("An input has changed or cannot be verified, so the job does not resume from its checkpoints.")
        shutil.rmtree(checkpoint_directory)
    token = before_save_hook.set(partial(inputs.write_manifest, checkpoint_directory))
    try:
        return run_experiment(
            experiment,
            Checkpoints(checkpoint_directory, experiment.hardware.checkpoint_seconds),
            lambda output: write_unscored_output(directory, output, inputs.resolve_files()),
        )
    finally:
        before_save_hook.reset(token)
