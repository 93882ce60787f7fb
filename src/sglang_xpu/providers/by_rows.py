"""Chooses between oneDNN's int4 matmul and ours for each range of rows, by timing both on the user's GPU.

Neither is known to be faster on a given card and driver. The fused step needs fewer launches around our matmul, so up
to that step's limit of tokens, whole fused ops are timed. The winners are saved, and later starts only read them.
"""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sglang_xpu import device, ops, providers
from sglang_xpu.child import Child, Failed
from sglang_xpu.ops.core import tiles
from sglang_xpu.ops.core.cases import case
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs, of_kind
from sglang_xpu.ops.fused import cases as fused_cases
from sglang_xpu.ops.fused.layout import TOKEN_LIMIT
from sglang_xpu.ops.fused.spec import FusedBlockSpec
from sglang_xpu.ops.matmul import cases as matmul_cases
from sglang_xpu.ops.matmul.spec import QuantMatmul, op_name
from sglang_xpu.providers import circumstances, fastest, inputs, onednn, selfcheck, timing
from sglang_xpu.providers.onednn import OP
from sglang_xpu.providers.selfcheck import replay
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.weight import Segment

logger = logging.getLogger(__name__)

ROWS = (1, 4, 8, 16, 32, 64, 256, 1024, 2048)  # the winner at 8 rows serves 5 to 8, and so on
MOST_OUTPUTS = 1 << 16  # a wider matrix is a head, which runs once in a step and would outweigh the layers
LIMIT = 180  # seconds for the subprocess to start, or to time one number of rows

Winners = dict[int, str]  # the faster provider, for each of ROWS


def choose(read_specs: Callable[[], Specs], graphs: bool) -> None:
    """Gives our kernels the ranges of rows at which they are right and faster, if oneDNN would serve them all.

    `read_specs` returns the model's specs under the present providers, and `graphs` says whether its decode steps are
    to run in graphs. Only the first model in a process is timed.
    """
    if not _is_contested() or not _int4_layers(read_specs()):
        return
    earlier = providers.preferred_by_rows(OP)
    providers.prefer_by_rows(OP, {1: "triton"})  # so that the fused ops' specs are those with our matmul
    specs = read_specs()
    winners = earlier or _saved(specs, graphs)
    op_names = [OP, *(op.name for op in ops.declared().values() if op.family == "fused")]
    can_win = "triton" in winners.values() if winners else _can_time()
    if can_win and selfcheck.passes(specs, op_names, "oneDNN computes every int4 matmul."):
        winners = winners or _measure_and_save(specs, graphs)
    else:
        winners = dict.fromkeys(winners, onednn.NAME)
    providers.prefer_by_rows(OP, winners)
    if winners and not earlier:
        logger.info("sglang-xpu: the int4 matmul is %s.", describe(winners))


def describe(winners: Winners) -> str:
    """Returns a phrase such as "triton's up to 16 rows, then onednn's"."""
    (*rows, _), (*owners, last) = winners.keys(), winners.values()
    changes = zip(rows, owners, [*owners[1:], last], strict=True)
    ranges = [f"{owner}'s up to {most} rows" for most, owner, following in changes if owner != following]
    return ", then ".join([*ranges, f"{last}'s"])


def _is_contested() -> bool:
    chosen = providers.choice(OP)
    return chosen.provider == onednn.NAME and chosen.usual and "triton" in providers.runnable(OP)


def _can_time() -> bool:
    """The times of an interpreted kernel say nothing about a GPU."""
    return not device.interpreted()


def _is_int4(codec: Codec) -> bool:
    return op_name(codec) == OP


def _int4_layers(specs: Specs) -> list[QuantMatmul]:
    return [spec for spec in of_kind(QuantMatmul, specs) if _is_int4(spec.format) and spec.outputs <= MOST_OUTPUTS]


def _fused_layers(specs: Specs) -> list[tuple[Op, Any]]:
    """Returns the fused ops in which our kernels run an int4 matmul, each with its spec."""
    return [
        (op, spec)
        for op in ops.declared().values()
        if op.family == "fused"
        for spec in of_kind(FusedBlockSpec, specs)
        if isinstance(spec, op.spec)
        and any(_is_int4(codec) for layer in spec.projections.values() for codec, _ in layer.segments)
    ]


def _names(specs: Specs, graphs: bool) -> dict[int, str]:
    """Returns the key under which each winner is saved. It includes a hash of the model's layers."""
    layers = sorted(map(repr, [*_int4_layers(specs), *(spec for _, spec in _fused_layers(specs))]))
    return {rows: f"rows={rows} graphs={graphs} layers={circumstances.key({'layers': layers})}" for rows in ROWS}


def _saved(specs: Specs, graphs: bool) -> Winners:
    saved, names = fastest.read(OP), _names(specs, graphs)
    is_whole = all(saved.get(name) in ("triton", onednn.NAME) for name in names.values())
    return {rows: saved[name] for rows, name in names.items()} if is_whole else {}


def _measure_and_save(specs: Specs, graphs: bool) -> Winners:
    """Times both in a subprocess, so that a fault costs only a warning. Returns no winners after one."""
    logger.info("sglang-xpu: timing our int4 matmul against oneDNN's. Later starts will skip this.")
    winners, in_graphs = {}, graphs and replay.failure(_int4_layers(specs)[0].dtype) is None
    try:
        with Child(LIMIT) as child:
            child.hold(Contest, specs, onednn.NAME, in_graphs, device.module().current_device(), tiles.adopted())
            for rows in ROWS:
                ours, theirs = child.call(Contest.seconds, rows)
                logger.debug("sglang-xpu: %d rows take us %.0f us, and oneDNN %.0f.", rows, ours * 1e6, theirs * 1e6)
                winners[rows] = "triton" if ours <= fastest.WORTHWHILE * theirs else onednn.NAME
    except (Failed, OSError) as failure:
        logger.warning(
            "sglang-xpu: oneDNN computes every int4 matmul, because timing ours against it failed: %s. "
            "The next start tries again.",
            failure,
        )
        return {}
    fastest.save(OP, {name: winners[rows] for rows, name in _names(specs, graphs).items()})
    return winners


class Contest:
    """Times one of each of a model's distinct layers, with our int4 matmul and with the provider `rival`'s."""

    def __init__(self, specs: Specs, rival: str, graphs: bool, gpu: int, tuned: dict[str, dict[str, Any]]) -> None:
        device.module().set_device(gpu)
        tiles.adopt(tuned)
        self._specs, self._rival, self._graphs = specs, providers.runnable(OP)[rival], graphs

    def seconds(self, rows: int) -> tuple[float, float]:
        """Returns our time and the rival's, each summed over the layers."""
        if rows <= TOKEN_LIMIT and (fused := _fused_layers(self._specs)):
            times = [self._time_fused(op, spec, rows) for op, spec in fused]
        else:
            times = [self._time_matmul(spec, rows) for spec in _int4_layers(self._specs)]
        ours, theirs = map(sum, zip(*times, strict=True))
        return ours, theirs

    def _time_matmul(self, spec: QuantMatmul, rows: int) -> tuple[float, float]:
        op, sizes = ops.declared()[OP], {"rows": rows, "outputs": spec.outputs, "columns": spec.columns}
        copies = inputs.copies(op, case(matmul_cases.build, spec.dtype, **sizes, form=spec.format, bias=spec.bias))
        return self._time(op.triton, copies), self._time(self._rival, copies)

    def _time_fused(self, op: Op, spec: Any, rows: int) -> tuple[float, float]:
        copies = inputs.copies(op, fused_cases.timed_batch(spec, rows))
        with_rival = [fused_cases.with_matmul(arguments, self._rival_matmul) for arguments in copies]
        return self._time(op.triton, copies), self._time(op.triton, with_rival)

    def _rival_matmul(self, x: Tensor, segment: Segment) -> Tensor:
        run = self._rival if _is_int4(segment.codec) else providers.serve(op_name(segment.codec))
        return run(x, segment)

    def _time(self, run: Callable[..., Any], copies: list[dict[str, Any]]) -> float:
        return timing.seconds(inputs.calls(run, copies), self._graphs)
