"""Fail if fedbench's modules import each other in a cycle, counting imports in functions and under TYPE_CHECKING."""

import sys

import grimp
import networkx


def find_cycles() -> list[list[str]]:
    """Return the modules of each strongly connected component of the import graph."""
    imports = grimp.build_graph("fedbench", cache_dir=None)
    graph = networkx.DiGraph({module: imports.find_modules_directly_imported_by(module) for module in imports.modules})
    return [sorted(modules) for modules in networkx.strongly_connected_components(graph) if len(modules) > 1]


if __name__ == "__main__":
    sys.exit("\n".join(f"Import cycle: {', '.join(modules)}" for modules in find_cycles()) or None)
