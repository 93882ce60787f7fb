"""Models a whole call of an op: each of our launches, and each kernel of torch's that runs between them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.core.cases import Maker, Work
from tools.cost import bounds, operands, profiles
from tools.cost.bounds import Bounds
from tools.cost.hardware import Card
from tools.cost.profiles import Profile
from tools.cost.workloads import Workload
from tools.intel import interpret, launches
from tools.intel.launches import Launch

_aten = torch.ops.aten
_MATMULS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_GATHERS = (_aten.index, _aten.index_select, _aten.gather, _aten.embedding)
_NO_KERNEL = (*operands.ALLOCATIONS, _aten._unsafe_view, _aten._local_scalar_dense)


@dataclass(frozen=True)
class TorchKernel:
    name: str
    work: Work


@dataclass(frozen=True)
class Step:
    """One kernel of a call. Only ours have a profile."""

    name: str
    bounds: Bounds
    profile: Profile | None = None


class Times(NamedTuple):
    """What is recorded of a `Cost`."""

    limit: float
    floor: float
    likely: float
    bottleneck: str
    launches: int


@dataclass(frozen=True)
class Cost:
    """A call's times in microseconds. Its kernels run back to back, so neither they nor the limit include launching."""

    steps: list[Step]
    limit: float

    @property
    def floor(self) -> float:
        return sum(step.bounds.floor_time for step in self.steps)

    @property
    def likely(self) -> float:
        return sum(step.bounds.likely_time for step in self.steps)

    @property
    def bottleneck(self) -> str:
        """What bounds the likely time of the kernel that takes longest."""
        longest = max(self.steps, key=lambda step: step.bounds.likely_time)
        return longest.bounds.bottleneck

    @property
    def times(self) -> Times:
        return Times(self.limit, self.floor, self.likely, self.bottleneck, len(self.steps))

    def of_kernel(self, name: str) -> "Cost":
        """Returns the cost of one kernel, against the roofline of its own traffic and matmuls."""
        steps = [step for step in self.steps if step.name == name]
        if not steps:
            raise LookupError(f"The call launches no kernel that is named {name}.")
        return Cost(steps, sum(step.bounds.roofline for step in steps))


def cost(workload: Workload, card: Card) -> Cost:
    kernels, work = plan(workload, card)
    return Cost(_steps(kernels, card), bounds.of_work(work, card).floor_time)


def cost_of(call: Callable[[], Any], work: Work, card: Card) -> Cost:
    """Models any function that launches Triton kernels on CPU tensors. `work` gives its limit."""
    return Cost(_steps(_kernels(call, card), card), bounds.of_work(work, card).floor_time)


def plan(workload: Workload, card: Card) -> tuple[list[Launch | TorchKernel], Work]:
    """Returns the kernels that a workload runs on a card, and the work that it needs. This compiles nothing."""
    with device.assume(card.device), operands.LargeTensorsBlank():
        arguments = workload.case.build(Maker("cpu", workload.case.dtype))
        work = workload.op.work(**arguments)
    return _kernels(functools.partial(workload.op.triton, **arguments), card), work


def _kernels(call: Callable[[], Any], card: Card) -> list[Launch | TorchKernel]:
    found: list[Launch | TorchKernel] = []
    with launches.building(found.append, card.device), operands.LargeTensorsBlank(), _TorchKernels(found.append):
        call()
    return found


def _steps(kernels: Sequence[Launch | TorchKernel], card: Card) -> list[Step]:
    steps = []
    for position, kernel in enumerate(kernels):
        if isinstance(kernel, TorchKernel):
            steps.append(Step(kernel.name, bounds.of_work(kernel.work, card)))
            continue
        profile = profiles.of(kernel)
        steps.append(Step(kernel.name, bounds.of_launch(profile, card), profile))
        # A sort, for example, writes the indices that decide the path of the matmul after it.
        written = (kernel.arguments[index][1] for index in profile.written_arguments)
        indices = {_address(tensor) for tensor in written if tensor.dtype in (torch.int32, torch.int64)}
        later = (each.arguments for each in kernels[position + 1 :] if isinstance(each, Launch))
        if indices & set(map(_address, operands.tensors_in(*later))):
            interpret.run(kernel)
    return steps


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _TorchKernels(operands.Mode):
    """Passes the work of each torch op to `handler`: its operands' and results' bytes, and a matmul's FLOPs."""

    def __init__(self, handler: Callable[[TorchKernel], None]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), func.overloadpacket
        if not func.is_view and op not in _NO_KERNEL:
            inputs = operands.tensors_in(args[1:] if op in (_aten.copy_, _aten.fill_, _aten.zero_) else args)
            written = sum(tensor.nbytes for tensor in operands.tensors_in(result))
            read = written if op in _GATHERS else sum(tensor.nbytes for tensor in inputs)
            flops = 2 * result.numel() * inputs[-1].shape[-2] if op in _MATMULS else 0
            self.handler(TorchKernel(f"torch.{op.__name__}", Work(read + written, flops)))
        return result
