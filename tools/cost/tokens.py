"""Adds up one decode step of a whole model, for one request with 1,024 tokens of context, in a graph.

The weights are in int4, and the head is in 8 bits. Each matmul, attention layer and gated delta layer is modelled as
its op runs alone, with our kernels. The kernels that touch only a token's activations (norms, rope, activations,
routing and sampling) are counted as separate launches, and cost only the gap between two launches.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from sglang_xpu.ops.core.cases import Work
from tools.cost import bounds, hardware
from tools.cost.calls import Times
from tools.cost.hardware import B70, B580, Card

CONTEXT = 1024


@dataclass(frozen=True)
class Part:
    """Some of a step's kernels."""

    calls: Counter[str] = field(default_factory=Counter)  # how often each workload runs
    small_launches: int = 0
    plain_bytes: int = 0  # of the small 16-bit matmuls, such as a router, which are among the small launches

    def __add__(self, other: "Part") -> "Part":
        launches, plain_bytes = self.small_launches + other.small_launches, self.plain_bytes + other.plain_bytes
        return Part(self.calls + other.calls, launches, plain_bytes)

    def __rmul__(self, layers: int) -> "Part":
        return sum([self] * layers, Part())


def _linear(outputs: int, inputs: int, format_name: str = "int4") -> Part:
    return Part(Counter([f"dense.{format_name}.{outputs}x{inputs}.1"]))


def _plain(outputs: int, inputs: int) -> Part:
    return Part(small_launches=1, plain_bytes=2 * outputs * inputs)


def _attention(model: str, hidden: int, qkv: int, width: int, small_launches: int) -> Part:
    return (
        _linear(qkv, hidden) + Part(Counter([f"decode.{model}.1x{CONTEXT}"]), small_launches) + _linear(hidden, width)
    )


def _gated_delta(model: str, hidden: int, heads: int) -> Part:
    """Its small launch is the norm before it."""
    projections = _linear(2 * (16 + heads) * 128, hidden) + _plain(2 * heads, hidden) + _linear(hidden, heads * 128)
    return projections + Part(Counter([f"gdn-step.{model}.1"]), small_launches=1)


def _mlp(hidden: int, intermediate: int) -> Part:
    """Its small launches are the norm before it and the activation."""
    return _linear(2 * intermediate, hidden) + _linear(hidden, intermediate) + Part(small_launches=2)


def _moe(model: str, hidden: int, experts: int, shared: int) -> Part:
    """Its small launches are the choice of experts, and the gating of the shared expert."""
    routed = _plain(experts, hidden) + Part(Counter([f"experts.int4.{model}.1"]), small_launches=2)
    return routed + _mlp(hidden, shared) + _plain(1, hidden)


def _ends(vocabulary: int, hidden: int) -> Part:
    """The head has 8 bits. The small launches are the embedding, the last norm and the sampler's four."""
    return _linear(vocabulary, hidden, "int8") + Part(small_launches=6)


# Llama's attention has two small launches, the norm and rope. Qwen3.5's also norms q and k, and gates the result.
MODELS: dict[str, tuple[Part, tuple[Card, ...]]] = {
    "Llama-3.1-8B": (
        32 * (_attention("llama-8b", 4096, qkv=6144, width=4096, small_launches=2) + _mlp(4096, 14336))
        + _ends(128256, 4096),
        (B580, B70),
    ),
    "Qwen3.5-27B": (
        16 * _attention("qwen-27b", 5120, qkv=14336, width=6144, small_launches=5)
        + 48 * _gated_delta("qwen-27b", 5120, heads=48)
        + 64 * _mlp(5120, 17408)
        + _ends(248320, 5120),
        (B70,),
    ),
    "Qwen3.5-35B-A3B": (
        10 * _attention("qwen-35b", 2048, qkv=9216, width=4096, small_launches=5)
        + 30 * _gated_delta("qwen-35b", 2048, heads=32)
        + 40 * _moe("qwen-35b", 2048, experts=256, shared=512)
        + _ends(248320, 2048),
        (B70,),
    ),
}


def total(step: Part, times: Mapping[str, Times], card: Card) -> Times:
    """Returns the times of a step from those of its workloads. Only the likely time has gaps between the launches."""
    plain = bounds.of_work(Work(step.plain_bytes), card)
    limit, floor, likely, launches = plain.floor_time, plain.floor_time, plain.likely_time, step.small_launches
    by_bottleneck: Counter[str] = Counter()
    for name, count in step.calls.items():
        limit += count * times[name].limit
        floor += count * times[name].floor
        likely += count * times[name].likely
        launches += count * times[name].launches
        by_bottleneck[times[name].bottleneck] += count * times[name].likely
    return Times(limit, floor, likely + launches * hardware.LAUNCH_GAP, by_bottleneck.most_common(1)[0][0], launches)
