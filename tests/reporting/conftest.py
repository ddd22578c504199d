import pytest

from fedbench.config import compose
from fedbench.job import run_job
from tests.helpers import TINY_GAN


@pytest.fixture(scope="session")
def run_mgan_ai():
    """A function that runs every stage of mGAN-AI and of its evaluation for a few steps."""

    def run_in_directory(directory, *overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fedbench.evaluation.classifiers.STEP_COUNT", 4)
            return run_job(compose(["experiment=smoke_mgan_ai", *TINY_GAN.split(), *overrides]), directory)

    return run_in_directory


@pytest.fixture(scope="session")
def finished_run(run_mgan_ai, tmp_path_factory):
    """The output directory and the result of one such run."""
    directory = tmp_path_factory.mktemp("run")
    return directory, run_mgan_ai(directory)
