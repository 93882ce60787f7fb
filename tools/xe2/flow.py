"""Control flow: which threads run next, which of their lanes are enabled, and barriers.

All threads of a batch that are at one instruction run it together. When they part, those at the lowest instruction run
first, so they meet again where their paths join. The lanes of a thread part by `goto` (vISA, instructions/GOTO.md).
"""

from collections.abc import Callable

import numpy as np

from tools.xe2.errors import Fault, Unsupported
from tools.xe2.listing import Instruction
from tools.xe2.registers import Mask, Registers, halves

# A step runs one instruction. It returns the index of the next one, or None for the one that follows it.
Step = Callable[[], int | None]
FINISHED = 1 << 30
_AWAKE = -1


class Flow:
    def __init__(self, registers: Registers, warps: int, simd: int, on_barrier: Callable[[np.ndarray], None]) -> None:
        """`on_barrier` is told which groups pass a barrier."""
        self._registers, self._warps, self._simd, self._on_barrier = registers, warps, simd, on_barrier
        self._threads = registers.threads

    def reset(self, threads: int) -> None:
        """Starts the first `threads` threads at instruction 0. The others stay idle."""
        self._next = np.where(np.arange(self._threads) < threads, 0, FINISHED)  # Stale while a thread runs.
        self._at_barrier = np.zeros(self._threads, bool)
        self._signalled = np.zeros(self._threads, bool)
        self._wakes_at = np.full((self._threads, self._simd), _AWAKE)
        self._lanes_changed()
        self._schedule()

    def move_on(self, target: int | np.ndarray) -> int:
        """Sends the running threads to `target`, and returns the instruction that runs next."""
        np.copyto(self._next, target, where=self.running)
        return self._schedule()

    def _schedule(self) -> int:
        ready = np.where(self._at_barrier, FINISHED, self._next)
        at = int(ready.min())
        if at == FINISHED and self._at_barrier.any():
            raise Fault("some threads of a group ended while others wait at a barrier")
        self.running = ready == at
        self._running_count = int(np.count_nonzero(self.running))
        # The running threads stop here, to take along those that wait for their turn.
        self.meeting_point = int(ready.min(where=~self.running, initial=FINISHED))
        self._others_finished = self._running_count == np.count_nonzero(self._next != FINISHED)
        self._masks: dict[tuple[int, int, bool], Mask] = {}
        return at

    def _lanes_changed(self) -> None:
        self._awake = self._wakes_at == _AWAKE
        self._all_awake = bool(self._awake.all())
        self._masks = {}

    def lanes(self, instruction: Instruction) -> Callable[[], Mask]:
        """Returns a function that gives the lanes that the execution mask enables."""
        first, size, unmasked = key = instruction.first_lane, instruction.size, instruction.unmasked
        if not unmasked and first + size > self._simd:
            raise Unsupported(f"a masked instruction beyond the kernel's {self._simd} lanes")

        def read() -> Mask:
            if self._running_count == self._threads and (unmasked or self._all_awake):
                return None
            if key not in self._masks:
                mask = np.repeat(self.running[:, None], size, 1)
                if not unmasked:
                    mask &= self._awake[:, first : first + size]
                self._masks[key] = mask.reshape(self._threads, *halves(size))
            return self._masks[key]

        return read

    def writable_lanes(self, instruction: Instruction) -> Callable[[], Mask]:
        """As `lanes`, for an instruction that changes only registers. It may change those of a finished thread."""
        lanes, unmasked = self.lanes(instruction), instruction.unmasked
        return lambda: None if self._others_finished and (unmasked or self._all_awake) else lanes()

    def predicate(self, instruction: Instruction) -> Callable[[], np.ndarray]:
        """Returns a function that gives each lane's predicate."""
        name = instruction.predicate.lstrip("~")
        flag, reduction = name[:4], name[5:]
        bits = self._registers.flag(flag, instruction.first_lane, instruction.size)
        if reduction not in ("", "any", "all"):
            raise Unsupported(f"unknown predicate {name}")

        def read() -> np.ndarray:
            if not reduction:
                return bits
            reduce = np.any if reduction == "any" else np.all
            return np.broadcast_to(reduce(bits, axis=(1, 2), keepdims=True), bits.shape)

        return (lambda: ~read()) if instruction.predicate.startswith("~") else read

    def predicated(self, instruction: Instruction, lanes: Callable[[], Mask]) -> Callable[[], Mask]:
        """Narrows `lanes` to those whose predicate holds, if the instruction has one."""
        if not instruction.predicate:
            return lanes
        predicate = self.predicate(instruction)

        def read() -> Mask:
            mask = lanes()
            return predicate() if mask is None else mask & predicate()

        return read

    def enabled(self, instruction: Instruction) -> Callable[[], Mask]:
        return self.predicated(instruction, self.lanes(instruction))

    def bind(self, instruction: Instruction, at: int, labels: dict[str, int]) -> Step:
        """Returns the step of a branch or of a `sync`."""
        match instruction.opcode, instruction.function, [labels.get(label) for label in instruction.operands]:
            case ("nop", "", _) | ("sync", "nop" | "allrd" | "allwr", _):
                return lambda: None  # Every result is ready at once, so there is nothing to wait for.
            case "sync", "bar", _ if instruction.operands == ["0x0"] and not instruction.predicate:
                return lambda: self._wait_at_barrier(at)
            case "jmpi", "", [int(target)]:
                return self._jump(instruction, at, target)
            case "goto", "" | "b", [int(next_join), int(target)]:
                return self._goto(instruction, at, next_join, target)
            case "join", "", [int(next_join)] if not instruction.predicate:
                return lambda: self._join(at, next_join)
        raise Unsupported("unknown form of control flow")

    def _jump(self, instruction: Instruction, at: int, target: int) -> Step:
        enabled = self.enabled(instruction)

        def step() -> int | None:
            mask = enabled()
            jumping = self._running_count if mask is None else np.count_nonzero(mask)
            if not jumping:
                return None
            if jumping < self._running_count:
                return self.move_on(np.where(mask[:, 0, 0], target, at + 1))
            return target if target < self.meeting_point else self.move_on(target)

        return step

    def _goto(self, instruction: Instruction, at: int, next_join: int, target: int) -> Step:
        if instruction.first_lane or instruction.size not in (1, self._simd):
            raise Unsupported("a goto for only some of the kernel's lanes")
        predicate = self.predicate(instruction) if instruction.predicate else None

        def step() -> int | None:
            active = self._awake & self.running[:, None]
            going = active & predicate().reshape(self._threads, -1) if predicate else active
            if not going.any():
                return None
            if target > at:
                self._wakes_at[going] = target
                self._lanes_changed()
                return self.move_on(np.where(self._awake.any(1), at + 1, next_join))
            looping = going.any(1)
            self._wakes_at[active & ~going & looping[:, None]] = at + 1
            self._lanes_changed()
            return self.move_on(np.where(looping, target, at + 1))

        return step

    def _join(self, at: int, next_join: int) -> int | None:
        if self._all_awake:
            return None
        self._wakes_at[(self._wakes_at == at) & self.running[:, None]] = _AWAKE
        self._lanes_changed()
        return None if self._all_awake else self.move_on(np.where(self._awake.any(1), at + 1, next_join))

    def signal_barrier(self) -> None:
        self._signalled |= self.running

    def _wait_at_barrier(self, at: int) -> int:
        if (self.running & ~self._signalled).any():
            raise Fault("a thread waits at a barrier that it has not signalled")
        self._at_barrier |= self.running
        passing = self._at_barrier.reshape(-1, self._warps).all(1)
        if passing.any():
            self._on_barrier(passing)
            self._at_barrier.reshape(-1, self._warps)[passing] = False
            self._signalled.reshape(-1, self._warps)[passing] = False
        return self.move_on(at + 1)

    def end_threads(self) -> int:
        self._wakes_at[self.running] = _AWAKE
        self._lanes_changed()
        return self.move_on(FINISHED)
