"""Discovery of the options of every config group, both shipped and user-defined."""

from importlib.resources import files
from pathlib import Path

CONFIG_PACKAGE = "fedbench.conf"

type Catalog = dict[str, dict[str, Path]]  # file paths by group name and option name


def list_shipped_options() -> Catalog:
    """Return the options in fedbench's config package."""
    return find_options(Path(str(files(CONFIG_PACKAGE))))


def list_options(config_dir: Path | str | None = None) -> Catalog:
    """Return the options in `config_dir` and the shipped ones, which shadow those of the same name, as in Hydra."""
    custom, shipped = find_options(Path(config_dir).expanduser()) if config_dir else {}, list_shipped_options()
    return {group: dict(sorted((custom.get(group, {}) | shipped.get(group, {})).items())) for group in shipped | custom}


def find_options(directory: Path) -> Catalog:
    """Return every `GROUP/NAME.yaml` in `directory`."""
    catalog: Catalog = {}
    for file in sorted(directory.glob("[!.]*/[!.]*.yaml")):
        catalog.setdefault(file.parent.name, {})[file.stem] = file
    return catalog


def read_description(option: Path) -> str:
    """Return the first comment line of the file `option`, or an empty string if it does not start with a comment."""
    for line in map(str.strip, option.read_text(encoding="utf-8-sig", errors="replace").splitlines()):
        if line and not line.startswith("#"):
            break
        if (text := line.lstrip("# ")) and not text.startswith("@"):  # such as Hydra's @package
            return text
    return ""
