"""Names the calls that the model times. Each is built by its op's own case builder, at a real model's sizes.

decode.MODEL.REQUESTSxKEYS   decode.llama-8b.16x1024     also decode-fp8 and verify, which has four drafts
prefill.MODEL.NEW+CACHED     prefill.llama-1b.1024+4096
prompt.MODEL.TOKENS          prompt.qwen-4b.2048         a prefill without a cached prefix
gdn.MODEL.TOKENS             gdn.qwen-4b.4096            also gdn-step, whose last number counts requests
dense.FORMAT.NxK.ROWS        dense.int4.28672x4096.16
experts.FORMAT.MODEL.TOKENS  experts.mxfp4.gpt-oss.32
bench.OP.INDEX               bench.attention.dense.0     the op's cases in `sglang-xpu bench`
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from sglang_xpu import ops
from sglang_xpu.integration.features.attention import PAGE_SIZE
from sglang_xpu.ops.core.cases import Case, case
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import BF16, FP16
from sglang_xpu.ops.experts import cases as experts_cases
from sglang_xpu.ops.experts.layout import Nonlinearity
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.gdn import cases as gdn_cases
from sglang_xpu.ops.matmul import cases as quant_cases
from sglang_xpu.ops.paged_attention import cases as attention_cases
from sglang_xpu.ops.paged_attention.spec import E4M3, PagedAttention
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.codecs.mxfp4 import Mxfp4
from sglang_xpu.weights.codecs.nvfp4 import Nvfp4
from sglang_xpu.weights.gguf import blocks

Value = TypeVar("Value")

DRAFTS = 4

ATTENTION = {
    "llama-1b": PagedAttention(BF16, 32, 8, 64, 64, page_size=PAGE_SIZE),
    "llama-8b": PagedAttention(FP16, 32, 8, 128, 128, page_size=PAGE_SIZE),
    "qwen-30b": PagedAttention(BF16, 32, 4, 128, 128, page_size=PAGE_SIZE),
    "qwen-4b": PagedAttention(BF16, 16, 4, 256, 256, page_size=PAGE_SIZE),
    "qwen-27b": PagedAttention(BF16, 24, 4, 256, 256, page_size=PAGE_SIZE),
    "qwen-35b": PagedAttention(BF16, 16, 2, 256, 256, page_size=PAGE_SIZE),
}
GDN_HEADS = {"qwen-4b": (16, 32), "qwen-27b": (16, 48), "qwen-35b": (16, 32)}  # of keys and of values, each of 128
EXPERTS = {
    "qwen-30b": ExpertLayer(BF16, 128, 8, 2048, 768),
    "qwen-35b": ExpertLayer(BF16, 256, 8, 2048, 512),
    "gpt-oss": ExpertLayer(
        BF16, 32, 4, 2880, 2880, Nonlinearity("clamped", "alternate", 7.0, 1.702), biases=(True, True)
    ),
}
# Each weight format, and the dtype of the activations.
FORMATS = {
    "int4": (Int4(128), BF16),
    "int4-fp16": (Int4(128), FP16),
    "int8": (Int8(), BF16),
    "fp8": (Fp8(128), BF16),
    "mxfp4": (Mxfp4(), BF16),
    "nvfp4": (Nvfp4(), BF16),
}
GGUF_FORMATS = {kind.lower(): (blocks.codec(kind), BF16) for kind in blocks.TYPES if kind != "MXFP4"}


@dataclass(frozen=True)
class Workload:
    op: Op
    case: Case


class UnknownWorkload(ValueError):
    """A name is not that of a workload."""


def named(name: str) -> Workload:
    kind, _, rest = name.partition(".")
    try:
        return _choose(_KINDS, kind)(*rest.split("."))
    except (ValueError, TypeError, IndexError) as error:
        raise UnknownWorkload(f"{name!r} is not a workload: {error}") from None


def bench_cases(op: Op) -> list[Case]:
    """Returns the cases that `sglang-xpu bench` times by default: those of the first example model that has the op."""
    return next(filter(None, map(op.timed_cases, ops.examples().values())), [])


def _choose(table: Mapping[str, Value], key: str) -> Value:
    if key not in table:
        raise ValueError(f"{key!r} is not one of {', '.join(table)}")
    return table[key]


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def _attention(step: str, build: Callable[..., object], layer: PagedAttention, **batch: object) -> Workload:
    return Workload(ops.declared()[f"paged_attention.{step}"], case(build, layer.dtype, layer=layer, **batch))


def _decode(model: str, batch: str, **changes: object) -> Workload:
    requests, keys = map(_count, batch.split("x"))
    layer = dataclasses.replace(_choose(ATTENTION, model), **changes)
    return _attention("decode", attention_cases.build_decode, layer, cached=(keys,) * requests)


def _decode_fp8(model: str, batch: str) -> Workload:
    return _decode(model, batch, cache_dtype=E4M3)


def _verify(model: str, batch: str) -> Workload:
    requests, keys = map(_count, batch.split("x"))
    layer = dataclasses.replace(_choose(ATTENTION, model), drafts=DRAFTS)
    return _attention(
        "verify", attention_cases.build_extend, layer, new=(DRAFTS,) * requests, cached=(keys,) * requests
    )


def _prefill(model: str, tokens: str) -> Workload:
    new, cached = map(_count, tokens.split("+"))
    return _attention("prefill", attention_cases.build_extend, _choose(ATTENTION, model), new=(new,), cached=(cached,))


def _prompt(model: str, tokens: str) -> Workload:
    return _attention("prompt", attention_cases.build_prompt, _choose(ATTENTION, model), new=(_count(tokens),))


def _gdn(model: str, tokens: str) -> Workload:
    sizes = {"lengths": (_count(tokens),), "heads": _choose(GDN_HEADS, model), "sizes": (128, 128)}
    return Workload(ops.declared()["gdn.prefill"], case(gdn_cases.prefill, BF16, **sizes))


def _gdn_step(model: str, requests: str) -> Workload:
    sizes = {"slots": _count(requests), "heads": _choose(GDN_HEADS, model), "sizes": (128, 128)}
    return Workload(ops.declared()["gdn.step"], case(gdn_cases.step, BF16, **sizes))


def _dense(format_name: str, shape: str, rows: str) -> Workload:
    (form, dtype), (outputs, columns) = _choose(FORMATS | GGUF_FORMATS, format_name), map(_count, shape.split("x"))
    sizes = {"rows": _count(rows), "outputs": outputs, "columns": columns, "form": form}
    # The ops of all the formats share one wrapper.
    return Workload(ops.declared()["quant.int4"], case(quant_cases.build, dtype, **sizes))


def _experts(format_name: str, model: str, tokens: str) -> Workload:
    form, dtype = _choose(FORMATS | GGUF_FORMATS, format_name)
    layer = dataclasses.replace(_choose(EXPERTS, model), dtype=dtype, formats=(form, form))
    return Workload(ops.declared()["experts"], case(experts_cases.build, dtype, layer=layer, tokens=_count(tokens)))


def _bench(*words: str) -> Workload:
    op = _choose(ops.declared(), ".".join(words[:-1]))
    return Workload(op, bench_cases(op)[int(words[-1])])


_KINDS: dict[str, Callable[..., Workload]] = {
    "decode": _decode,
    "decode-fp8": _decode_fp8,
    "verify": _verify,
    "prefill": _prefill,
    "prompt": _prompt,
    "gdn": _gdn,
    "gdn-step": _gdn_step,
    "dense": _dense,
    "experts": _experts,
    "bench": _bench,
}
