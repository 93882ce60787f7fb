"""Chooses the cases that the interpreter runs: a small one for each kernel and dtype of an op, or all of them."""

import ast
import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import torch

import sglang_xpu
from sglang_xpu import device, ops
from sglang_xpu.ops.core.cases import Case, Maker
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import BF16, FP16, FP32, Specs, of_kind
from tools.intel import launches

# pvc takes bmg's forms of the kernels, and dg2 has others, without `tl.dot`.
GPU_FAMILIES = ("bmg", "dg2")

# A kernel's name, and the case's dtype if one of the kernel's tensors has it.
KernelInDtype = tuple[str, torch.dtype | None]


@dataclass(frozen=True)
class Run:
    """One case of an op, with a GPU family's kernels and tiles."""

    op: Op
    case: Case
    gpu_family: str
    kernels: frozenset[KernelInDtype]
    switches: frozenset[tuple[str, str, bool]]  # A kernel's name, and the name and value of a boolean constexpr.
    is_edge: bool  # If not, it is one of the self-check's, which launch the same binaries as a real model's layers.
    cost: int  # A rough measure of the interpreter's work.

    @property
    def covers(self) -> frozenset[tuple]:
        return self.kernels | self.switches

    def __str__(self) -> str:
        return f"{self.op.name} [{self.case.name}] as on {self.gpu_family}"


def every(op: Op, gpu_family: str, more_edges: bool = False) -> list[Run]:
    """Returns the op's edge cases and, for bmg, the self-check's cases for the real models in every dtype."""
    if op.declines(device.FAMILIES[gpu_family]):
        return []
    cases = [(case, True) for case in (*op.edge_cases, *(op.cases.more_edge_cases if more_edges else ()))]
    if gpu_family == "bmg":
        layers = [layer for specs in ops.examples().values() for layer in in_every_dtype(op, specs)]
        cases += [(case, False) for case in op.checked_cases(layers)]
    found = []
    with launches.building(lambda launch: launched.append(launch), device.FAMILIES[gpu_family]):
        for case, is_edge in cases:
            launched: list[launches.Launch] = []
            make = Maker("meta", case.dtype)
            op.triton(**case.build(make))
            kernels = frozenset((launch.name, _dtype_used(launch, case.dtype)) for launch in launched)
            cost = sum(tensor.numel() for tensor in make.made) + 1000 * sum(map(_warps, launched))
            found.append(Run(op, case, gpu_family, kernels, _switches(launched), is_edge, cost))
    return found


def fewest(runs: list[Run]) -> list[Run]:
    """Returns cheap runs that cover one op's kernels in each dtype, and each boolean constexpr both ways.

    They have bmg's tiles and real models' layers wherever that is possible.
    """
    chosen, covered = [], set()
    for run in sorted(runs, key=lambda run: (GPU_FAMILIES.index(run.gpu_family), run.is_edge, run.cost)):
        if not run.covers <= covered:
            chosen.append(run)
            covered |= run.covers
    for run in list(chosen):  # A later run may cover all that an earlier one does.
        if run.covers <= {each for other in chosen if other is not run for each in other.covers}:
            chosen.remove(run)
    return chosen


def kernels_in_source() -> set[str]:
    """Returns the name of every `@kernel` in the package, whether or not an op launches it."""
    return {
        node.name
        for path in Path(sglang_xpu.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and "kernel" in map(ast.unparse, node.decorator_list)
    }


def in_every_dtype(op: Op, specs: Specs) -> Specs:
    """Returns the op's layers in each dtype that `--dtype` can give them, apart from those that it declines.

    A layer in float32 is so in every model. An op with no edge case in float32 does not serve it.
    """
    dtypes = (FP16, BF16, FP32) if any(case.dtype == FP32 for case in op.edge_cases) else (FP16, BF16)
    layers = (
        dataclasses.replace(spec, dtype=dtype)
        for spec in of_kind(op.spec, specs)
        for dtype in ([FP32] if spec.dtype == FP32 else dtypes)
    )
    return tuple(layer for layer in layers if not op.declines_spec(layer))


def _dtype_used(launch: launches.Launch, dtype: torch.dtype) -> torch.dtype | None:
    return dtype if any(getattr(value, "dtype", None) == dtype for _, value in launch.arguments) else None


def _switches(launched: list[launches.Launch]) -> frozenset[tuple[str, str, bool]]:
    settings = ((launch.name, *setting) for launch in launched for setting in launch.variant.settings.items())
    return frozenset(setting for setting in settings if isinstance(setting[2], bool))


def _warps(launch: launches.Launch) -> int:
    return math.prod(launch.grid) * launch.variant.settings.get("num_warps", 4)
