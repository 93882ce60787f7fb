"""Groups the workloads into the rows of the manual's table. Most rows have a goal for the B580."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from tools.cost.calls import Cost
from tools.cost.workloads import FORMATS, GGUF_FORMATS


@dataclass(frozen=True)
class Suite:
    title: str
    goal: tuple[float, float] | None  # the most for the floor and for the likely time, as multiples of the limit
    workloads: tuple[str, ...]
    # If this is given, only that kernel counts, and its limit is that of the bytes and matmuls that it does itself.
    kernel: str = ""

    def judged(self, cost: Cost) -> Cost:
        """Returns the part of a workload's cost that the goal applies to."""
        return cost.of_kernel(self.kernel) if self.kernel else cost


def _names(*parts: str | Iterable[object]) -> tuple[str, ...]:
    """Returns each name that takes one word from each of the parts."""
    choices = ([part] if isinstance(part, str) else map(str, part) for part in parts)
    return tuple(map(".".join, itertools.product(*choices)))


_SMALL_HEADS, _LARGE_HEADS = ("llama-1b", "llama-8b"), ("qwen-4b", "qwen-27b")
_HEADS = *_SMALL_HEADS, *_LARGE_HEADS
_BATCHES = "1x1024", "1x32768", "16x1024"
_GDN = _names("gdn.qwen-4b", [512, 4096])

# Llama-3.1-8B's gate and up projection is timed in every format. Its smallest and its deepest layer are timed in int4.
_GATE_UP, _OTHER_LAYERS = "28672x4096", ("4096x4096", "4096x14336")

# The types that make up nearly all of the GGUF files that people download.
_COMMON_GGUF = "q4_k", "q5_k", "q6_k", "q8_0", "iq4_xs"
_OTHER_GGUF = [name for name in GGUF_FORMATS if name not in _COMMON_GGUF]


def _prefills(models: Iterable[str]) -> tuple[str, ...]:
    return _names("prefill", models, ["1024+4096"]) + _names("prompt", models, [1024, 4096])


def _dense(rows: Iterable[int]) -> tuple[str, ...]:
    return _names("dense", FORMATS, _GATE_UP, rows) + _names("dense.int4", _OTHER_LAYERS, rows)


def _experts(tokens: Iterable[int]) -> tuple[str, ...]:
    formats = [name for name in FORMATS if name not in ("mxfp4", "int4-fp16")]
    return _names("experts", formats, "qwen-30b", tokens) + _names("experts.mxfp4.gpt-oss", tokens)


SUITES = {
    "decode": Suite(
        "Decode attention, 16-bit KV cache",
        (1.2, 1.5),
        _names("decode", _HEADS, _BATCHES) + _names("decode.llama-8b", ["4x4096", "16x32768"]),
    ),
    "verify": Suite("Verifying four drafts", (1.2, 1.5), _names("verify", _HEADS, _BATCHES)),
    "decode-fp8": Suite("Decode attention, fp8 KV cache", (1.3, 2), _names("decode-fp8", _HEADS, _BATCHES)),
    "prefill": Suite("Prefill attention, heads of 64 and 128", (1.25, 2.5), _prefills(_SMALL_HEADS)),
    "prefill-256": Suite("Prefill attention, heads of 256", (2, 4), _prefills(_LARGE_HEADS)),
    "gdn": Suite("Gated delta prefill", None, _GDN),
    "gdn-scan": Suite("`gdn_scan` alone", (1.3, 2.5), _GDN, kernel="gdn_scan"),
    "dense-small": Suite("Dense matmul, 1 to 16 rows", (1.1, 1.3), _dense([1, 4, 16])),
    "dense-large": Suite(
        "Dense matmul, 17 to 4,096 rows",
        (1.25, 1.7),
        _dense([32, 64, 256, 4096]) + _names("dense.int4", _GATE_UP, [17, 128, 1024]),
    ),
    "experts-small": Suite("Experts, 1 to 32 tokens", (1.2, 1.5), _experts([1, 4, 32])),
    "experts-large": Suite("Experts, 2,048 tokens", (1.5, 2.5), _experts([2048])),
    "gguf-small": Suite(
        "GGUF's Q4_K, Q5_K, Q6_K, Q8_0 and IQ4_XS, 1 to 16 rows",
        (1.15, 1.4),
        _names("dense", _COMMON_GGUF, _GATE_UP, [1, 4, 16]),
    ),
    "gguf-large": Suite(
        "Those GGUF types, 32 to 4,096 rows", None, _names("dense", _COMMON_GGUF, _GATE_UP, [32, 256, 4096])
    ),
    "gguf-experts": Suite(
        "Experts in Q4_K, Q5_K and Q6_K, 1 to 2,048 tokens",
        None,
        _names("experts", _COMMON_GGUF[:3], "qwen-30b", [1, 32, 2048]),
    ),
    "gguf-other": Suite("GGUF's other types, 1 and 16 rows", None, _names("dense", _OTHER_GGUF, _GATE_UP, [1, 16])),
}
