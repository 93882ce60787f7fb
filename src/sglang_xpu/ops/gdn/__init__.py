"""The gated delta net of Qwen3.5 and Qwen3-Next. `reference` has the maths, and `layout` the shapes."""

from sglang_xpu.ops.core.op import Op, without_matrix_units
from sglang_xpu.ops.gdn import cases, fallback, reference
from sglang_xpu.ops.gdn.kernels import buffered, chunked, recurrent, step
from sglang_xpu.ops.gdn.spec import GatedDelta

OPS = (
    Op(
        "gdn.decode",
        reference.decode,
        fallback.decode,
        recurrent.decode,
        spec=GatedDelta,
        edges=cases.DECODE_EDGES,
        checked=cases.decode_checked,
        work=cases.work,
        timed=cases.decode_timed,
    ),
    Op(
        "gdn.buffered",
        reference.buffered,
        fallback.buffered,
        buffered.buffered,
        spec=GatedDelta,
        edges=cases.BUFFERED_EDGES,
        checked=cases.buffered_checked,
        work=cases.work,
        timed=cases.buffered_timed,
    ),
    Op(
        "gdn.step",
        reference.step,
        fallback.step,
        step.step,
        spec=GatedDelta,
        edges=cases.STEP_EDGES,
        checked=cases.step_checked,
        work=cases.work,
        timed=cases.step_timed,
        decoding=cases.step_decoding,
    ),
    Op(
        "gdn.verify",
        reference.verify,
        fallback.verify,
        recurrent.verify,
        spec=GatedDelta,
        edges=cases.VERIFY_EDGES,
        checked=cases.verify_checked,
        work=cases.work,
        timed=cases.verify_timed,
    ),
    Op(
        "gdn.prefill",
        reference.prefill,
        fallback.prefill,
        chunked.prefill,
        spec=GatedDelta,
        edges=cases.PREFILL_EDGES,
        checked=cases.prefill_checked,
        work=cases.work,
        timed=cases.prefill_timed,
        declines=without_matrix_units,
    ),
)
