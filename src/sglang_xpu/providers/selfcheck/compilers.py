"""Compiles a model's kernels on the CPU's spare cores, ahead of the self-check, which then finds them on disk.

Compiling takes most of a first start. Triton caches its output on disk, and so does Intel's driver, which makes the
machine code when a kernel is loaded. The compilers are processes, because that load holds the GIL. They launch
nothing, so they cannot fault the GPU. Nobody waits for them: the self-check compiles whatever they have not finished,
and reports any kernel that does not compile.
"""

import contextlib
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from sglang_xpu import device, host
from sglang_xpu.child import Child
from sglang_xpu.ops.core import tiles
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers import warm_up

MOST = 6  # compilers
MEMORY_EACH = 3 << 30  # about twice what torch and a compiler take, since each TP rank starts compilers of its own


def count() -> int:
    """Returns how many compilers this machine has room for. One core is left for the self-check."""
    if device.interpreted():
        return 0
    return min(len(os.sched_getaffinity(0)) - 1, host.available_memory() // MEMORY_EACH, MOST)


def start(specs: Specs, stack: contextlib.ExitStack) -> None:
    """Starts the compilers, on this process's GPU and with this process's tiles. Closing `stack` ends them."""
    claims = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    names, gpu = warm_up.triton_ops(specs), device.module().current_device()
    for _ in range(count()):
        child = stack.enter_context(Child(limit=math.inf, log=Path(os.devnull)))
        child.send(compile_unclaimed, specs, names, claims, gpu, tiles.adopted())


def compile_unclaimed(specs: Specs, names: list[str], claims: Path, gpu: int, tuned: dict[str, dict[str, Any]]) -> None:
    """Compiles the kernels of the ops `names`, except those that another compiler has claimed by a file in `claims`."""
    device.module().set_device(gpu)
    tiles.adopt(tuned)
    device.touch()
    launches = warm_up.launches(specs, names)
    for index, binding in enumerate(dict.fromkeys(launch.binding for launch in launches)):
        try:
            (claims / str(index)).touch(exist_ok=False)
        except FileExistsError:
            continue
        for launch in launches:
            if launch.binding is binding:
                launch.load()
