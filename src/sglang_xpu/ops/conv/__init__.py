"""The short causal convolution in front of a gated delta net, with each sequence's last tokens kept in a pool."""

from sglang_xpu.ops.conv import cases, fallback, reference
from sglang_xpu.ops.conv.kernels import drafts, sequences
from sglang_xpu.ops.conv.spec import Convolution
from sglang_xpu.ops.core.op import Op

OPS = (
    Op(
        "conv.decode",
        reference.decode,
        fallback.decode,
        sequences.decode,
        spec=Convolution,
        edges=cases.DECODE_EDGES,
        checked=cases.decode_checked,
        work=cases.work,
        timed=cases.decode_timed,
    ),
    Op(
        "conv.prefill",
        reference.prefill,
        fallback.prefill,
        sequences.prefill,
        spec=Convolution,
        edges=cases.PREFILL_EDGES,
        checked=cases.prefill_checked,
        work=cases.work,
        timed=cases.prefill_timed,
    ),
    Op(
        "conv.verify",
        reference.verify,
        fallback.verify,
        drafts.verify,
        spec=Convolution,
        edges=cases.VERIFY_EDGES,
        checked=cases.verify_checked,
        work=cases.work,
    ),
)
