"""Tunes the kernels' tile parameters one value at a time, and keeps a change if it is correct and faster."""

import itertools
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from sglang_xpu import device, ops, providers, settings
from sglang_xpu.bench import overlap
from sglang_xpu.errors import brief
from sglang_xpu.ops.core import launch, tiles
from sglang_xpu.ops.core.cases import Case, Maker
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers import fastest, inputs, onednn, timing, tuned
from sglang_xpu.providers.fastest import WORTHWHILE

OVERLAP = "overlap"  # the tile parameter that moves LoRA's shrink to a second stream, and changes no kernel


class Step(NamedTuple):
    """One experiment: set the parameter `name` of a tile table to `value`, or with no table compare the op's providers.

    A table may affect every op in `op`'s op family.
    """

    op: Op
    table: str = ""
    name: str = ""
    value: Any = None

    @property
    def key(self) -> str:
        """The step's name in a tuning file, which must stay the same in every release."""
        return f"{self.table} {self.name}={self.value}" if self.table else f"{self.op.name} providers"


class _Call(NamedTuple):
    op: Op
    case: Case
    launches: tuple[Any, ...]  # the result of `_launches`, with the tiles that have been kept so far


class Tuner:
    def __init__(self, specs: Specs, file: Path, clock: timing.Clock = timing.seconds) -> None:
        self.specs, self.file, self.clock = specs, file, clock
        self.tuning = tuned.read(file)
        self._used = {name: op for name, op in ops.declared().items() if op.timed_cases(specs)}
        self._times: dict[tuple[Any, ...], float] = {}
        self._checked: set[tuple[Any, ...]] = set()

    def steps(self) -> list[Step]:
        """Returns the steps not yet tried, starting with those that affect the largest share of decoding time.

        Among steps of equal effect the tables take turns, so that a run which is cut short has helped them all.
        """
        used = self._used
        owners = {op.family: op for op in reversed(used.values())} | used  # a table may bear an op family's name
        turns = [
            [Step(op, table.name, name, value) for name, values in table.space.items() for value in values]
            for table in tiles.TABLES.values()
            if (op := owners.get(table.name.partition(":")[0])) and not op.declines(device.current())
        ]
        contests = [Step(op) for name, op in used.items() if name != onednn.OP]  # a server's start decides that one
        every = [*filter(None, itertools.chain(*itertools.zip_longest(*turns))), *contests]
        left = [step for step in every if step.key not in self.tuning.tried]
        with tiles.trying(self.tuning.tiles):
            affected = self._bytes_affected(left)
        # A capture on two streams that fails may break the process, so it comes last.
        return sorted(left, key=lambda step: (step.name == OVERLAP, -affected.get(step.key, 0)))

    def _bytes_affected(self, steps: list[Step]) -> dict[str, int]:
        """Returns, for each step, the bytes that are moved by the decode launches that it would change.

        Decoding is memory-bound, so bytes stand for time and no kernel need run. The step that compares an op's
        providers gets the lowest figure of that op's main steps, so that Triton is tuned before it meets the others.
        """
        decode_calls = self._calls(self._used.values(), Op.decoding_cases)
        moved: dict[str, dict[str, int]] = {name: {} for name in self._used}
        for op, case, _ in decode_calls:
            arguments = case.build(inputs.OnDevice(settings.device_kind(), case.dtype))
            moved[op.name][case.name] = op.work(**arguments).bytes
        changed = {step.key: self._changed(step, decode_calls) for step in steps if step.table}
        affected = {key: sum(moved[op.name][case.name] for op, case, _ in calls) for key, calls in changed.items()}
        for name, op in self._used.items():
            own = {key: sum(moved[name][c.case.name] for c in calls if c.op is op) for key, calls in changed.items()}
            # A main step changes more than half as many of this op's bytes as the step that changes the most.
            main = (affected[key] for key, size in own.items() if 2 * size > max(own.values()))
            affected[Step(op).key] = min(main, default=sum(moved[name].values()))
        return affected

    def take(self, step: Step) -> str:
        """Tries a step, and returns its outcome.

        The step is saved as tried first, so one that kills the process is not run again.
        """
        self.tuning.tried.append(step.key)
        tuned.save(self.file, self.tuning)
        try:
            with tiles.trying(self.tuning.tiles):
                if step.name == OVERLAP:
                    return self._try_overlap(step)
                return self._try_value(step) if step.table else self._try_providers(step.op)
        except KeyboardInterrupt:
            self.tuning.tried.pop()
            raise
        except Exception as error:
            if not device.works():  # every later step would fail too, and be on file as tried
                raise OSError(f"The device failed under {step.key}: {brief(error)}. Run this again to go on.") from None
            return f"dropped: {brief(error)}"
        finally:
            tuned.save(self.file, self.tuning)

    def _tiles_with(self, step: Step) -> dict[str, dict[str, Any]]:
        return {step.table: self.tuning.tiles.get(step.table, {}) | {step.name: step.value}}

    def _calls(self, among: Iterable[Op], cases: Callable[[Op, Specs], list[Case]]) -> list[_Call]:
        served = (op for op in among if not op.declines(device.current()))
        return [_Call(op, case, _launches(op, case)) for op in served for case in cases(op, self.specs)]

    def _changed(self, step: Step, calls: list[_Call]) -> list[_Call]:
        """Returns the calls whose launches the step would change."""
        related = (call for call in calls if call.op.family == step.op.family)
        with tiles.trying(self._tiles_with(step)):
            return [call for call in related if _launches(call.op, call.case) != call.launches]

    def _try_overlap(self, step: Step) -> str:
        if tiles.TABLES[step.table].pick()[step.name] == step.value:
            return "no change"
        block, change, pairs = overlap.Block(self.specs), self._tiles_with(step), []
        for _ in range(3):
            before = block.added(self.clock)
            with tiles.trying(change):
                pairs.append((before, block.added(self.clock)))
        now, changed = (min(times) * 1e6 for times in zip(*pairs, strict=True))
        outcome = f"LoRA adds {changed:.1f} us to a layer, beside {now:.1f}"
        if any(after > WORTHWHILE * before for before, after in pairs):
            return outcome
        with tiles.trying(change):
            block.check()
        self.tuning.tiles |= change
        return f"{outcome}: kept"

    def _try_value(self, step: Step) -> str:
        family, change = (op for op in self._used.values() if op.family == step.op.family), self._tiles_with(step)
        if not (changed := self._changed(step, self._calls(family, Op.timed_cases))):
            return "no change"
        ratio = self._ratio(changed, change)
        if ratio <= WORTHWHILE:
            self._times.clear()  # the gain may come from one slow sample of the present tiles, so time both again
            ratio = max(ratio, self._ratio(changed, change))
        if ratio > WORTHWHILE:
            return f"{ratio:.2f} of the time"
        with tiles.trying(change):
            for op in {call.op.name: call.op for call in changed}.values():
                self._check(op, op.triton)
        self.tuning.tiles |= change
        return f"{ratio:.2f} of the time: kept"

    def _try_providers(self, op: Op) -> str:
        winner, usual, seconds = fastest.run(op, op.timed_cases(self.specs), self.clock)
        if winner == usual:
            return f"{usual} stays"
        self._check(op, providers.runnable(op.name)[winner])
        self.tuning.providers[op.name] = winner
        return f"{winner} takes {seconds[winner] / seconds[usual]:.2f} of {usual}'s time: kept"

    def _ratio(self, calls: list[_Call], change: dict[str, dict[str, Any]]) -> float:
        """Returns the geometric mean of the calls' times with the change, divided by that without it."""

        def mean() -> float:
            return statistics.geometric_mean(self._device_time(op, case) for op, case, _ in calls)

        with tiles.trying(change):
            after = mean()
        return after / mean()

    def _device_time(self, op: Op, case: Case) -> float:
        if (key := (op.name, case.name, _launches(op, case))) not in self._times:
            self._times[key] = self.clock(inputs.calls(op.triton, inputs.copies(op, case)), True)  # in a graph
        return self._times[key]

    def _check(self, op: Op, run: Callable[..., Any]) -> None:
        for case in op.checked_cases(self.specs):
            if (key := (op.name, case.name, run, _launches(op, case))) not in self._checked:
                compare(op, case, run, settings.device_kind())
                self._checked.add(key)


def _launches(op: Op, case: Case) -> tuple[Any, ...]:
    """Returns what the op would launch with the current tiles, without running anything."""
    found: list[tuple[Any, ...]] = []
    with launch.intercept(lambda each: found.append((each.binding, each.grid))):
        op.triton(**case.build(Maker("meta", case.dtype)))
    return tuple(found)
