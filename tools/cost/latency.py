"""Times one thread that has a core to itself. It issues in order, and waits wherever the compiler wrote a wait.

An instruction waits in two ways. `$3` gives a message or a DPAS token 3, and `$3.dst` waits for that token's result.
`F@2` waits for the float pipe's last instruction but one, and I, L and M name the integer, long and math pipes.
"""

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tools import xe2
from tools.cost import instructions
from tools.cost.hardware import LATENCY

_LETTERS = {"float": "F", "int": "I", "long": "L", "math": "M"}


class _Timing(NamedTuple):
    pipe: str
    cycles: float  # for which it occupies the pipe
    issue: int  # the cycles until the thread's next instruction
    latency: int  # for a load, that of a hit in the L1 cache
    letter: str | None  # of its pipe, if others wait for that pipe by distance
    token: str | None
    has_result: bool
    awaited_tokens: list[str]
    awaited_distances: list[tuple[str, int]]


def cycles_alone(kernel: xe2.Kernel, family: str, counts: xe2.Counts, uncached: Collection[int]) -> float:
    """Returns the cycles of the traced thread.

    Its group's first read of a line goes to memory if the buffer is in `uncached`, and otherwise to the L2 cache.
    """
    timing_of = functools.cache(lambda index: _timing(kernel.code[index], family))
    now = 0.0
    pipe_free: dict[str, float] = {}
    token_ready: dict[str, float] = {}
    line_ready: dict[int, float] = {}
    results: dict[str, list[float]] = {letter: [] for letter in _LETTERS.values()}
    for index, lines in counts.trace:
        timing = timing_of(index)
        now = max(now, pipe_free.get(timing.pipe, 0))
        for token in timing.awaited_tokens:
            now = max(now, token_ready.get(token, 0))
        for letter, distance in timing.awaited_distances:
            if len(results[letter]) >= distance:
                now = max(now, results[letter][-distance])

        ready = now + timing.latency
        if lines is not None and len(lines):
            arrival = now + LATENCY["memory" if _buffer(lines) in uncached else "l2"]
            ready = max(ready, *(line_ready.setdefault(line, arrival) for line in lines.tolist()))
        if timing.letter:
            results[timing.letter].append(ready)
        if timing.token:
            token_ready[timing.token] = ready if timing.has_result else now
        pipe_free[timing.pipe] = now + timing.cycles
        now += timing.issue
    return now


def _buffer(lines: np.ndarray) -> int:
    return int(xe2.buffer_of(lines[:1])[0])


def _timing(instruction: xe2.Instruction, family: str) -> _Timing:
    pipe, cycles = instructions.pipe(instruction, family)
    letter, message = _LETTERS.get(pipe), instruction.message
    if message:
        latency = LATENCY["shared" if instruction.function == "slm" else "l1"]
    else:
        latency = LATENCY.get(pipe, LATENCY["alu"])

    token, tokens, distances = None, [], []
    for wait in instruction.waits:
        if found := re.fullmatch(r"\$(\d+)(\.dst)?", wait):
            tokens.append(found[1])  # A token must be free before it is given out again.
            token = token if found[2] else found[1]
        elif found := re.fullmatch(r"([FILMA]?)@(\d)", wait):
            letters = _LETTERS.values() if found[1] == "A" else found[1] or letter or ""
            distances += [(each, int(found[2])) for each in letters]
    synchronises = instruction.function if instruction.opcode == "sync" else ""
    if synchronises == "allwr":
        tokens += re.findall(r"\$(\d+)", " ".join(instruction.operands))

    issue = LATENCY["barrier"] if synchronises == "bar" else 1
    has_result = instruction.operands[:1] != ["null"]
    return _Timing(pipe, cycles, issue, latency, letter, token, has_result, tokens, distances)
