import pkgutil
import sys

import pytest

import fedbench
from tests.helpers import run_command

# The import paths that the manual of release 0.1.0 shows.
RELEASED_PATHS = """
api.run api.sweep attacks.base.Attack attacks.base.Knowledge attacks.findings.Findings attacks.findings.Reconstruction
attacks.inversion.case.Case attacks.inversion.case.Recovery attacks.inversion.labels.infer_labels
attacks.inversion.settings.Inverting captures.capture captures.write_capture config.build_experiment config.compose
data.album.Album data.album.split_three_ways data.pictures.fit_images data.settings.Photos errors.UserError
experiment.run_experiment federation.hooks.Defense federation.hooks.Deployment federation.hooks.Selection
federation.scenario.Scenario job.run_job services.recognisers.open_recogniser settings.Settings
tasks.classification.LabelledImages
"""


@pytest.mark.parametrize("path", RELEASED_PATHS.split())
def test_a_released_name_is_defined_at_its_path(path):
    definition = pkgutil.resolve_name(f"fedbench.{path}")
    assert definition.__name__ == path.rpartition(".")[2]
    assert definition.__module__.startswith(f"fedbench.{path.rpartition('.')[0]}")


@pytest.mark.parametrize("name", fedbench.__all__)
def test_a_public_name_is_importable_and_documented(name):
    definition = getattr(fedbench, name)
    assert definition.__doc__ and not definition.__doc__.startswith(f"{name}(")  # a dataclass's generated docstring


def test_importing_the_package_does_not_import_torch(tmp_path):
    script = "import sys; from fedbench import ThreatModel, compose; sys.exit('torch' in sys.modules)"
    assert run_command(sys.executable, "-c", script, directory=tmp_path).returncode == 0
