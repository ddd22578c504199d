"""The text of `fedbench --help`."""

import shutil
import sys
import textwrap
from pathlib import Path

from fedbench._internal.catalog import Catalog, read_description

INTRODUCTION = """\
fedbench: privacy and poisoning attacks on federated learning, and the cost of defending against them.

  fedbench                                  run mGAN-AI on the bundled MNIST subset
  fedbench attack=mgan_ai dataset=att       select an option of a config group
  fedbench 'defense=[clip,noise]'           apply several defenses in order
  fedbench fl.rounds=20 seed=3              override settings
  fedbench dataset=att --cfg job --resolve  print the resolved config
  fedbench -m seed=0,1,2                    run a sweep; repeat the command to resume it
  fedbench report DIRECTORY                 summarize all runs under a directory
  fedbench --config-dir DIRECTORY           add your own options
  eval "$(fedbench -sc install=bash)"       enable tab completion
  fedbench --hydra-help                     list Hydra's flags"""
MIN_DESCRIPTION_WIDTH = 30


def format_help(catalog: Catalog) -> str:
    """Return the usage examples, followed by the description of every option in `catalog`."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize  # unwrapped in a pipe, for grep
    return "\n\n".join([INTRODUCTION, *(_format_group(group, options, width) for group, options in catalog.items())])


def _format_group(group: str, options: dict[str, Path], width: int) -> str:
    indent = max(map(len, options)) + 4
    lines = [f"{group}="]
    for name, file in options.items():
        wrapped = textwrap.wrap(read_description(file), max(width - indent, MIN_DESCRIPTION_WIDTH))
        lines.append((f"  {name}".ljust(indent) + f"\n{' ' * indent}".join(wrapped)).rstrip())
    return "\n".join(lines)
