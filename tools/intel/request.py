"""Records which of its own kernels SGLang launches for a Llama request, by running the engine on the simulator."""

import dataclasses
import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from sglang_xpu import simulator
from sglang_xpu.bench.checkpoints import write_model
from sglang_xpu.bench.shapes import LLAMA_8B
from tools.intel.variant import Variant, specialise


def record() -> list[Variant]:
    """Serves two requests with SGLang's default settings, and returns the variants. The second has a cached prefix."""
    with tempfile.TemporaryDirectory() as folder:
        environment = simulator.environment(os.environ) | {
            "SGLANG_XPU_PROVIDER": "torch",  # This is quicker, and `launches` finds our own kernels.
            "XDG_CACHE_HOME": folder,
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [sys.executable, "-m", __name__, folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        if done.returncode:
            raise RuntimeError(f"SGLang did not serve a request on the simulator:\n{done.stderr[-4000:]}")
        variants = [pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.variant")]
    return sorted(variants, key=lambda variant: (variant.name, variant.job))


def _record_launches(folder: Path) -> None:
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if kernel.fn.__module__.startswith("sglang."):
            variant, _ = specialise(kernel, args, kwargs)
            name = hashlib.sha256(variant.job.encode()).hexdigest()
            (folder / f"{name}.variant").write_bytes(pickle.dumps(variant))
        interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    InterpretedFunction.run = run


def _serve(folder: Path) -> None:
    from sglang import Engine

    # A real model's heads, in a model small enough to interpret.
    model = dataclasses.replace(LLAMA_8B, hidden=64, intermediate=64, heads=4, kv_heads=1, vocab=128)
    path = write_model(folder / "model", model, layers=1)
    sizes = {"max_total_tokens": 2048, "max_running_requests": 8, "context_length": 256}
    with Engine(model_path=str(path), load_format="dummy", skip_tokenizer_init=True, **sizes) as engine:
        for length in 70, 80:  # Each is longer than a page.
            engine.generate(input_ids=list(range(length)), sampling_params={"max_new_tokens": 3, "temperature": 0})


if __name__ in ("__main__", "__mp_main__"):  # SGLang's workers import this module under the second name.
    _record_launches(Path(sys.argv[1]))
if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
