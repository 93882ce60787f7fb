"""Unpacks Intel's Triton and GPU compiler under the user's cache folder, without changing the system."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

# The last part is the format version: raise it when what is unpacked here changes.
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sglang-xpu-intel" / "1"
TRITON = "triton-xpu==3.3.0b1"  # The newest that PyPI has.
SUITE = "forky"  # No stable Debian release has a recent ocloc. This one is "testing", so its versions move.
PACKAGES = ("intel-ocloc", "libigc2", "libc6", "libstdc++6", "libgcc-s1", "zlib1g")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
RECORDED = {"intel-ocloc": "26.27.39122.14", "libigc2": "2.40.14"}  # Spills fail only under these versions.


class ToolchainError(RuntimeError):
    """The toolchain could not be fetched."""


def triton_site() -> Path:
    """Returns the folder that provides Intel's Triton when it is first on the import path."""
    return _unpacked(f"triton-{sys.implementation.cache_tag}", _unpack_triton)


def ocloc() -> list[str]:
    """Returns the command that starts Intel's offline GPU compiler."""
    usr = _unpacked("ocloc", _unpack_ocloc) / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    # It needs a newer libc than most machines have, so it starts through that libc's own loader.
    loader = libraries / "ld-linux-x86-64.so.2"
    return [str(loader), "--library-path", str(libraries), str(next(usr.glob("bin/ocloc-*")))]


@functools.cache
def versions() -> dict[str, str]:
    """Returns Intel's version of each part of the GPU compiler, without Debian's revision."""
    listed = (_unpacked("ocloc", _unpack_ocloc) / "versions").read_text()
    return {
        name: version.rpartition("-")[0] for name, version in map(str.split, listed.splitlines()) if name in RECORDED
    }


def describe() -> str:
    return ", ".join([TRITON.replace("==", " "), *(f"{name} {version}" for name, version in versions().items())])


def _unpacked(name: str, unpack: Callable[[Path], None]) -> Path:
    """Returns a folder of the cache, and unpacks it if it is missing. This is safe against races and interruptions."""
    folder = HOME / name
    if not folder.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        with FileLock(HOME / f"{name}.lock"):
            if not folder.exists():
                print(f"Unpacking {name} into {HOME}", file=sys.stderr)
                partial = HOME / f"{name}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                unpack(partial)
                partial.rename(folder)
    return folder


def _unpack_triton(folder: Path) -> None:
    _run(sys.executable, "-m", "pip", "install", "--target", folder, "--no-deps", TRITON, "setuptools")
    for unused in ("bin", "lib/cupti"):  # 200 MB of NVIDIA's tools.
        shutil.rmtree(folder / "triton/backends/nvidia" / unused)


def _unpack_ocloc(folder: Path) -> None:
    mirror = re.search(r"^'(.*/debian)/dists/[^/]*/InRelease'", _run("apt-get", "update", "--print-uris"), re.MULTILINE)
    if not mirror:
        raise ToolchainError("Intel's GPU compiler comes from Debian, and apt's sources name no Debian mirror.")
    apt = folder / "apt"
    for part in ("lists/partial", "cache", "empty"):
        (apt / part).mkdir(parents=True)
    (apt / "status").touch()
    (apt / "sources.list").write_text(f"deb [arch=amd64 signed-by={KEYRING}] {mirror[1]} {SUITE} main\n")
    # apt reads this after the machine's settings: their proxy stays, and their hooks, which touch system caches, go.
    (apt / "conf").write_text(f"""
        #clear APT::Update::Pre-Invoke;
        #clear APT::Update::Post-Invoke;
        #clear APT::Update::Post-Invoke-Success;
        Dir::Etc::SourceList "{apt}/sources.list";
        Dir::Etc::SourceParts "{apt}/empty";
        Dir::State::Lists "{apt}/lists";
        Dir::State::status "{apt}/status";
        Dir::Cache "{apt}/cache";
    """)
    _run("apt-get", "-c", apt / "conf", "--error-on=any", "update")
    _run("apt-get", "-c", apt / "conf", "download", *PACKAGES, cwd=apt)
    archives = sorted(apt.glob("*.deb"))
    for archive in archives:
        _run("dpkg", "--extract", archive, folder)
    (folder / "versions").write_text("".join(_run("dpkg-deb", "--show", archive) for archive in archives))
    shutil.rmtree(apt)


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    if not shutil.which(command[0]):
        raise ToolchainError(f"Unpacking Intel's compiler needs {command[0]}, as on Debian for x86-64.")
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise ToolchainError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout
