"""Searches for a test case that catches a fault. Each search runs in a forked process, which imports the ops anew."""

import functools
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import sglang_xpu
from sglang_xpu import settings
from tools.faults.fault import BadFault, Fault

OP_TESTS, SELF_CHECK = "op tests", "self-check"


def caught(fault: Fault, check: str) -> bool:
    """Returns whether the op tests, or the self-check, catch the fault.

    For the op tests, one failing case is enough. The self-check must fail for every one of the fault's layers, because
    a model may have only one of them.
    """
    with tempfile.TemporaryDirectory() as folder:
        fault.plant(Path(folder))
        found = (_catches(folder, fault, check, layer) for layer in fault.layers)
        return any(found) if check == OP_TESTS else all(found)


def _catches(folder: str, fault: Fault, check: str, layer: str) -> bool:
    case = _forked(_first_failure, folder, fault, check, layer)
    if case and not _passes_without_faults(check, layer, case):
        raise BadFault(f"{fault}: the case [{case}] fails without the fault too.")
    return case is not None


@functools.cache
def _passes_without_faults(check: str, layer: str, name: str) -> bool:
    return _forked(_passes_by_name, check, layer, name)


def _forked(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _first_failure(folder: str, fault: Fault, check: str, layer: str) -> str | None:
    sglang_xpu.__path__.insert(0, folder)
    function = f"sglang_xpu.{fault.path.removesuffix('.py').replace('/', '.')}.{fault.function()}"
    entries = (entry for entry in _entries(check, layer) if function in _functions_run(entry))
    return next((entry.case.name for entry in entries if not _passes(entry)), None)


def _passes_by_name(check: str, layer: str, name: str) -> bool:
    return _passes(next(entry for entry in _entries(check, layer) if entry.case.name == name))


def _entries(check: str, layer: str) -> Iterator[Any]:
    """Returns the cases of a check: the op's edge cases for the op tests, or the layer's cases for the self-check."""
    from sglang_xpu import ops
    from sglang_xpu.providers.selfcheck import trial
    from tools.faults.layers import LAYERS

    name, spec = LAYERS[layer]
    op = ops.declared()[name]
    return trial.entries(op, "triton", op.triton, (spec,) if check == SELF_CHECK else (), edges=check == OP_TESTS)


def _passes(entry: Any) -> bool:
    """Only wrong values count as a failure. Any other error means that the fault is badly written, and is raised."""
    from sglang_xpu.ops.core.compare import compare
    from sglang_xpu.ops.core.comparison import Mismatch

    try:
        compare(entry.op, entry.case, entry.run, settings.device_kind())
    except Mismatch:
        return False
    return True


def _functions_run(entry: Any) -> set[str]:
    """Returns the full names of the kernels that a case launches, and of the Triton functions that they call."""
    from sglang_xpu.ops.core import launch
    from sglang_xpu.ops.core.cases import Maker

    waiting, found = [], set()

    def note(item: launch.Launch) -> None:
        decoder = vars(item.constants["CODEC"]).values() if item.constants.get("CODEC") else ()
        waiting.extend(each.fn for each in (item.kernel.jit, *decoder) if hasattr(each, "fn"))

    with launch.intercept(note):
        entry.run(**entry.case.build(Maker("meta", entry.case.dtype)))
    while waiting:
        found.add(function := waiting.pop())
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        waiting += [each.fn for each in named if hasattr(each, "fn") and each.fn not in found]
    return {f"{function.__module__}.{function.__name__}" for function in found}
