"""Runs a launch's work-groups, in batches whose threads execute each instruction together."""

import contextlib
import enum
import gc
import itertools
from collections.abc import Container, Iterable, Iterator

import numpy as np

from tools.xe2 import arithmetic, blocks, dataflow, dpas, messages
from tools.xe2.counts import Counter, Counts
from tools.xe2.errors import Error, Fault, Unsupported
from tools.xe2.flow import FINISHED, Flow, Step
from tools.xe2.listing import Instruction, Message
from tools.xe2.memory import GlobalMemory, LocalMemory, Memory
from tools.xe2.payload import Group, Launch, Payload
from tools.xe2.port import Port
from tools.xe2.races import RaceDetector
from tools.xe2.registers import Registers

# More threads share the cost of each NumPy call, but their registers must stay in the CPU's cache.
BATCH_THREADS = 512
# A batch that runs this many instructions is taken to loop for ever. That takes a few minutes.
STEP_LIMIT = 50_000_000


class _Goal(enum.Enum):
    VALUES = enum.auto()
    VALUES_AND_COUNTS = enum.auto()
    COUNTS = enum.auto()
    LENGTHS = enum.auto()


def run(launch: Launch, groups: Iterable[Group] | None = None, step_limit: int = STEP_LIMIT) -> None:
    """Runs all work-groups of a launch, or those with these IDs. They write to the storage of its pointers."""
    with _no_garbage_collection():
        _Machine(launch, groups, _Goal.VALUES).run(step_limit)


def count(launch: Launch, groups: Iterable[Group] | None = None, values: bool = True) -> Counts:
    """As `run`, and also counts what the groups do.

    Without `values`, it computes only what branches and addresses depend on, which is faster and gives the same counts.
    Stores then write nothing to global memory, and the messages that are only counted are not checked for bounds.
    """
    return _counts(launch, groups, _Goal.VALUES_AND_COUNTS if values else _Goal.COUNTS)


def lengths(launch: Launch, groups: Iterable[Group] | None = None) -> np.ndarray:
    """Returns `Counts.lengths`. It computes only what branches depend on, so it is fast enough for a whole grid."""
    return _counts(launch, groups, _Goal.LENGTHS).lengths


def _counts(launch: Launch, groups: Iterable[Group] | None, goal: _Goal) -> Counts:
    with _no_garbage_collection():
        return _Machine(launch, groups, goal).run(STEP_LIMIT)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Decoding makes thousands of closures. The collections that they set off would take a quarter of a short run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Machine:
    def __init__(self, launch: Launch, groups: Iterable[Group] | None, goal: _Goal) -> None:
        self._goal = goal
        self._needed: Container[int] = range(len(launch.kernel.code))
        if goal in (_Goal.COUNTS, _Goal.LENGTHS):
            self._needed = dataflow.needed(launch.kernel, for_addresses=goal is _Goal.COUNTS)
        self._kernel, self._warps = launch.kernel, launch.warps
        self._groups = _chosen_groups(launch, groups)
        batches = max(-(-len(self._groups) * launch.warps // BATCH_THREADS), 1)
        self._batch_groups = max(-(-len(self._groups) // batches), 1)
        threads = self._batch_groups * launch.warps

        global_memory = GlobalMemory()
        self._payload = Payload(launch, global_memory)
        self._shared = LocalMemory("shared memory", self._payload.shared_bytes, threads, sharers=launch.warps)
        # A message has 1, 2, 4 or 8 registers, and IGC rounds a reload up, such as three registers to four.
        self._spill = LocalMemory("spill memory", self._kernel.scratch_bytes, threads, sharers=1, overread=3 * 64)
        payload = LocalMemory("the payload", len(self._payload.buffer), threads, sharers=threads)
        payload.copies[0, : len(self._payload.buffer)] = self._payload.buffer
        self._memories: dict[str, Memory] = {
            "global": global_memory,
            "shared": self._shared,
            "spill": self._spill,
            "payload": payload,
        }
        self._registers = Registers(self._kernel.registers, threads, self._kernel.simd)
        self._races = RaceDetector(launch.warps)
        self._flow = Flow(self._registers, launch.warps, self._kernel.simd, self._races.barrier)
        instructions = len(self._kernel.code)
        self._counter = None
        if goal is not _Goal.VALUES:
            self._counter = Counter(instructions, self._groups, launch.warps, global_memory.buffers)
        # An instruction is decoded when a thread first reaches it. The last entry is for one that runs off the end.
        self._steps: list[Step | None] = [None] * (instructions + 1)

    def run(self, step_limit: int) -> Counts | None:
        for first in range(0, len(self._groups), self._batch_groups):
            groups = self._groups[first : first + self._batch_groups]
            for state in self._registers, self._shared, self._spill:
                state.reset()
            self._payload.start(self._registers, groups)
            self._flow.reset(len(groups) * self._warps)
            with np.errstate(all="ignore"):
                self._run_batch(step_limit)
            if self._counter:
                self._counter.end_batch(len(groups))
        return self._counter.counts if self._counter else None

    def _run_batch(self, step_limit: int) -> None:
        flow, steps, counter, at = self._flow, self._steps, self._counter, 0
        try:
            for _ in range(step_limit):
                step = steps[at]
                if step is None:
                    step = steps[at] = self._bind(at)
                if counter:
                    counter.note_run(at, flow.running)
                target = step()
                if target is None:
                    at += 1
                    if at == flow.meeting_point:
                        at = flow.move_on(at)
                elif target == FINISHED:
                    self._races.barrier(np.ones(self._batch_groups, bool))
                    return
                else:
                    at = target
            raise Fault(f"the kernel has not ended after {step_limit} instructions")
        except Error as error:
            where = f"`{self._kernel.code[at].text}`" if at < len(self._kernel.code) else "its end"
            raise type(error)(f"{self._kernel.entry}: {error}, at instruction {at}, {where}") from None

    def _bind(self, at: int) -> Step:
        if at == len(self._kernel.code):
            raise Fault("a thread ran out of code")
        instruction = self._kernel.code[at]
        if at not in self._needed and not (instruction.message and self._goal is _Goal.COUNTS):
            return lambda: None
        if instruction.message:
            return self._bind_message(at, instruction, instruction.message)
        if instruction.is_control_flow:
            return self._flow.bind(instruction, at, self._kernel.labels)
        if instruction.opcode == "dpas":
            return dpas.bind(instruction, self._registers, self._flow)
        return arithmetic.bind(instruction, self._registers, self._flow)

    def _bind_message(self, at: int, instruction: Instruction, message: Message) -> Step:
        if instruction.condition or instruction.saturate or (instruction.predicate and not message.space):
            raise Unsupported("unknown modifier of a message")
        if message.operation == "end":
            return self._flow.end_threads
        if message.operation == "fence":
            return lambda: None  # Every write is visible at once.
        if message.operation == "barrier":
            return self._bind_barrier(instruction, message)
        races = self._races if message.space == "shared" else None
        only_counts = message.prefetch or at not in self._needed  # A prefetch of a bad address does no harm.
        port = Port(at, instruction.text, message, self._memories[message.space], races, self._counter, only_counts)
        bind = blocks.bind if message.operation in ("load_block2d", "store_block2d") else messages.bind
        return bind(instruction, message, self._registers, self._flow, port)

    def _bind_barrier(self, instruction: Instruction, message: Message) -> Step:
        header = messages.operand_block(instruction.operands[1], 1, message.address_registers, self._registers)[0]
        producers_and_consumers = header[:, 10:12]

        def step() -> None:
            if (producers_and_consumers[self._flow.running] != self._warps).any():
                raise Unsupported("a barrier for only some threads of a group")
            self._flow.signal_barrier()

        return step


def _chosen_groups(launch: Launch, groups: Iterable[Group] | None) -> list[Group]:
    if groups is None:
        return [(x, y, z) for z, y, x in itertools.product(*map(range, reversed(launch.full_grid)))]
    chosen = [(int(x), int(y), int(z)) for x, y, z in groups]
    for group in chosen:
        if not all(0 <= index < size for index, size in zip(group, launch.full_grid, strict=True)):
            raise Error(f"the grid {launch.full_grid} has no group {group}")
    return chosen
