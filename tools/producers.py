"""Gives each package an environment that sees this one's, torch included: python -m tools.producers FOLDER PIN..."""

import importlib.metadata
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path


def install(folder: Path, pin: str) -> None:
    venv.create(folder, clear=True, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n")
    torch = f"torch=={importlib.metadata.version('torch')}"  # so that pip never downloads another
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--no-warn-conflicts", pin, torch], check=True)


if __name__ == "__main__":
    for pin in sys.argv[2:]:
        install(Path(sys.argv[1], pin.partition("==")[0]), pin)
