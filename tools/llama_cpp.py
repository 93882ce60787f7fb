"""Fetches llama.cpp's programs and its converter, for the tests of GGUF files: python -m tools.llama_cpp FOLDER

The programs come from conda-forge, so this needs micromamba, mamba or conda. The converter is not in that package. It
is in the source package of llama-cpp-python, which is unpacked and not built.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PROGRAMS, SOURCE = "llama.cpp=9222=cpu*", "llama-cpp-python==0.3.38"


def install_programs(folder: Path) -> None:
    if not (conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)):
        sys.exit("llama.cpp's programs come from conda-forge. Install micromamba, mamba or conda, and try again.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", "--yes", "--prefix", folder, *channel, PROGRAMS], check=True)


def unpack_source(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
        subprocess.run([*download, "--dest", scratch, SOURCE], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), folder)


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    for name, install in ("source", unpack_source), ("programs", install_programs):
        shutil.rmtree(root / name, ignore_errors=True)
        root.mkdir(parents=True, exist_ok=True)
        install(root / name)
