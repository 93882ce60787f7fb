"""A layer has two halves, each of which begins with a norm. One leaves its last projection for the next to compute."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from torch import Tensor

from sglang_xpu.integration.core.layers import unwrapped
from sglang_xpu.integration.features.fused.reading import Projected, Unfit, exactly, gain, projected
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.fused.layout import Rotation
from sglang_xpu.ops.fused.spec import FusedNorm, FusedQkv, FusedSwiglu
from sglang_xpu.providers import serve

Pair = tuple[Tensor, Tensor]


class Half:
    """Only the norm is ours. `rest(x, positions, batch)` is what follows it."""

    first: Projected | None = None
    last: Projected | None = None

    def __init__(self, norm: Any, rest: Callable[[Tensor, Tensor, Any], Tensor] = lambda x, *_: x) -> None:
        self.gain, self.rest = gain(norm), rest

    def spec(self, **stretch: Any) -> Spec:
        return FusedNorm(**stretch)

    def run(self, start: tuple[Any, ...], positions: Tensor, batch: Any) -> Pair:
        """`start` holds the arguments that all the fused ops have. It gives the input of `last`, and the residual."""
        x, residual = serve("fused.norm")(*start)
        return self.rest(x, positions, batch), residual


class Mlp(Half):
    first: Projected

    def __init__(self, norm: Any, mlp: Any) -> None:
        super().__init__(norm)
        exactly(mlp.act_fn, SiluAndMul)
        self.inner = inner = unwrapped(mlp.down_proj).input_size
        self.first = projected(mlp.gate_up_proj, inner, inner, inner)
        self.last = projected(mlp.down_proj, inner, len(norm.weight))

    def spec(self, **stretch: Any) -> Spec:
        return FusedSwiglu(**stretch, after=self.first.spec)

    def run(self, start: tuple[Any, ...], positions: Tensor, batch: Any) -> Pair:
        return serve("fused.swiglu")(*start, self.first.linear, self.inner)


class Attention(Half):
    first: Projected

    def __init__(self, norm: Any, block: Any, normed: bool = False) -> None:
        super().__init__(norm)
        self.attend, self.rope = block.attn, block.rotary_emb
        self.heads, self.widths = (block.num_heads, block.num_kv_heads), (block.q_size, block.kv_size, block.kv_size)
        self.first = projected(block.qkv_proj, sum(self.widths), *self.widths)
        self.last = projected(block.o_proj, block.q_size, len(norm.weight))
        self.norms: tuple[Any, ...] = ()
        if normed:
            of_q, of_k = gain(block.q_norm), gain(block.k_norm)
            if of_q[1:] != (of_k.eps, 0.0) or of_k.shift:
                raise Unfit("the model norms its queries and keys in different ways")
            self.norms = of_q.weight, of_k.weight, of_q.eps

    def spec(self, **stretch: Any) -> Spec:
        stretch |= {"neox": self.rope.is_neox_style, "cache_dtype": self.rope.cos_sin_cache.dtype}
        return FusedQkv(**stretch, after=self.first.spec, heads=self.heads, normed=bool(self.norms))

    def run(self, start: tuple[Any, ...], positions: Tensor, batch: Any) -> Pair:
        rotation = Rotation(*self.heads, positions, self.rope.cos_sin_cache, self.rope.is_neox_style, *self.norms)
        qkv, residual = serve("fused.qkv")(*start, self.first.linear, rotation)
        return self.attend(*qkv.split(self.widths, 1), batch), residual


def attention(norm: Any, block: Any, normed: bool = False) -> Half:
    """Any rope but a plain one over whole heads keeps its own launch."""
    rope = block.rotary_emb
    same = all(getattr(type(rope), name, None) is getattr(RotaryEmbedding, name) for name in ("forward", "forward_xpu"))
    if same and rope.rotary_dim == rope.head_size == block.head_dim:
        return Attention(norm, block, normed)
    return Half(norm, lambda x, positions, batch: block(positions=positions, hidden_states=x, forward_batch=batch))
