import pytest


@pytest.fixture
def config_directory(tmp_path):
    """User-defined options: one with a description, one without, and one that a shipped option shadows."""
    (tmp_path / "my/attack").mkdir(parents=True)
    (tmp_path / "my/attack/mine.yaml").write_text("# @package attack\n\n# Costs $5 a ${step}.\n# More.\nzoom: 1\n")
    (tmp_path / "my/attack/bare.yaml").write_text("zoom: 1\n# Not a leading comment.\n")
    (tmp_path / "my/attack/none.yaml").write_text("# Shadowed.\nzoom: 1\n")
    return tmp_path / "my"
