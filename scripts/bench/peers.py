"""Installing the peers from PyPI, each in an environment of its own that sees fedbench's torch."""

import subprocess
import sysconfig
import venv
from pathlib import Path

PEERS_DIRECTORY = Path("outputs/peers").absolute()
RELEASES = {"pfl": "0.6.0", "breaching": "0.1.2"}
# Less pfl's pins of packaging tools, and breaching's lpips, which their code does not need here.
DEPENDENCIES = {"pfl": ["dp-accounting<0.6", "prv-accountant<0.3", "multiprocess"], "breaching": []}


def install_peer(peer: str) -> Path:
    directory = PEERS_DIRECTORY / f"{peer}-{RELEASES[peer]}-python{sysconfig.get_python_version()}"
    python, installed = directory / "bin/python", directory / ".installed"
    if not installed.exists():
        venv.create(directory, clear=True, symlinks=True, with_pip=True)
        own = Path(sysconfig.get_path("purelib", vars={"base": str(directory)}))
        (own / "shared.pth").write_text(sysconfig.get_path("purelib"))
        install = [str(python), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        # pfl names Python 3.12 as its last, but is pure Python and gives the same weights on later ones.
        subprocess.run([*install, "--no-deps", "--ignore-requires-python", f"{peer}=={RELEASES[peer]}"], check=True)
        if DEPENDENCIES[peer]:
            subprocess.run([*install, *DEPENDENCIES[peer]], check=True)
        installed.touch()
    return python
