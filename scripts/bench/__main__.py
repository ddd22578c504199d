"""Times fedbench side by side with its peers, and prints a table for each part. Run nothing beside it."""

import argparse
import os
from collections.abc import Callable, Iterator

from markdown_table import format_markdown_table

from bench import commands, features, fedavg, fused, inversion, population, representatives, scaling
from bench.table import HEADER, Row

PARTS: dict[str, Callable[[str], Iterator[Row | str]]] = {
    "fedavg": fedavg.compare_on_one_thread,
    "fedavg_two_cores": fedavg.compare_on_two_cores,
    "inversion_steps": inversion.compare_steps,
    "inversion_quality": inversion.compare_time_to_quality,
    "population": population.compare_generations,
    "features": features.compare_lora_features,
    "representatives": representatives.compare_representatives,
    "paths": fused.compare_with_autograd,
    "growth": scaling.measure_scaling,
    "commands": commands.time_commands,
}


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="all, if none is named")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    os.environ["WANDB_MODE"] = "offline"
    for name in options.parts or PARTS:
        print(f"\n## {name}", flush=True)
        for index, result in enumerate(PARTS[name](options.device)):
            if isinstance(result, Row):
                table = format_markdown_table(HEADER, [result.format_cells(options.device)]).strip()
                print(table.splitlines()[-1] if index else f"\n{table}", flush=True)
            else:
                print(f"\n{result}", flush=True)


if __name__ == "__main__":
    main()
