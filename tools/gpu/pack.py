"""Packs what the NVIDIA rig lacks into .rig/, small enough to travel with the checkout: python -m tools.gpu.pack

The rig has no network. It has Python 3.12, torch, Triton, peft, pytest and the usual scientific packages.
"""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

RIG = Path(__file__).parents[2] / ".rig"

# At the versions installed here.
WHEELS = """
annotated-types anthropic apache-tvm-ffi asttokens blake3 compressed-tensors dill distro docstring-parser easydict
executing fastapi gguf httpcore2 httpx2 interegular ipython ipython-pygments-lexers jiter jsonschema
jsonschema-specifications loguru matplotlib-inline meteorjson msgspec openai opentelemetry-api parso partial-json-parser
peft pexpect prompt-toolkit ptyprocess pure-eval pybase64 pydantic pydantic-core python-multipart pyzmq referencing
rpds-py setproctitle sniffio stack-data starlette traitlets transformers truststore typing-inspection uvicorn watchfiles
wcwidth xgrammar zstandard addict cache-dit diffusers importlib-metadata
"""
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in (17, 24, 26, 27, 28))]
LEFT_OUT = ("__pycache__", "multimodal_gen/test", "multimodal_gen/apps")


def _wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith((".so", *LEFT_OUT)) else member


def main() -> None:
    shutil.rmtree(RIG, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in WHEELS.split()]
    target = ["--python-version=3.12", "--only-binary=:all:", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*pip, "download", "--no-deps", *target, "--dest", RIG, *pins], check=True)
    # Only for its entry points: the checkout's own source comes first on the rig's path.
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", RIG, RIG.parent], check=True)
    site = Path(sysconfig.get_path("purelib"))
    with tarfile.open(RIG / "sglang.tar.xz", "w:xz") as archive:
        for folder in (site / "sglang", *site.glob("sglang-*.dist-info")):
            archive.add(folder, folder.name, filter=_wanted)
    subprocess.run([sys.executable, "-m", "tests.harness.quantised_producers"], cwd=RIG.parent, check=True)
    print(f"{RIG}: {sum(path.stat().st_size for path in RIG.iterdir()) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
