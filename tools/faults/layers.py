"""The layers on which faults are tried. Each has the sizes of a real model, and names the op that serves it.

Most are in bfloat16, whose tolerance is the widest. The models are small, because the interpreter is slow.
"""

from dataclasses import replace

from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.attention.spec import Attention
from sglang_xpu.ops.conv.spec import Convolution
from sglang_xpu.ops.core.spec import BF16, FP16, FP32
from sglang_xpu.ops.dit.spec import DitBlock
from sglang_xpu.ops.embedding.spec import QuantEmbedding
from sglang_xpu.ops.expert_lora.spec import ExpertLora
from sglang_xpu.ops.experts.layout import Nonlinearity
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.fused.spec import FusedGdn, FusedMoe, FusedNorm, FusedQkv, FusedSwiglu, Projection
from sglang_xpu.ops.gdn.spec import GatedDelta
from sglang_xpu.ops.kv_cache.spec import KvStore
from sglang_xpu.ops.lora.spec import LoraEmbedding, LoraLinear
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.ops.moe.layout import Rule
from sglang_xpu.ops.moe.spec import Experts, Router, Selector
from sglang_xpu.ops.norm.spec import Norm, ResidualNorm
from sglang_xpu.ops.paged_attention.spec import E4M3, E5M2, PagedAttention
from sglang_xpu.ops.rope.spec import MultimodalRope, NormedRope, Rope
from sglang_xpu.ops.sampling.spec import Vocabulary
from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.codecs.mxfp4 import Mxfp4
from sglang_xpu.weights.codecs.nvfp4 import Nvfp4

INT4, FP8, MXFP4 = Int4(128), Fp8(128), Mxfp4()
ACT_ORDER = Int4(128, zeros=True, ordered=True)
MIXTRAL = ExpertLayer(BF16, 8, 2, 4096, 14336)
GPT_OSS = ExpertLayer(
    BF16, 32, 4, 2880, 2880, Nonlinearity("clamped", "alternate", 7.0, 1.702), (MXFP4, MXFP4), (True, True)
)
LLAMA = PagedAttention(BF16, 32, 8, 64, 64, page_size=64)
WIDE = PagedAttention(BF16, 40, 8, 128, 128)
SLIDING = PagedAttention(BF16, 64, 8, 64, 64, mapped=True, window=128, sinks=BF16, page_size=64)
DELTA, CONVOLUTION = GatedDelta(BF16, (16, 16), (128, 128), 4), Convolution(BF16, 6144, 4)
ADAPTED_EXPERTS = ExpertLora(BF16, 128, 8, 2048, 768, rank=16, slots=8)
DIT = DitBlock(BF16, hidden=5376, intermediate=14336, heads=56, head_size=128, rotary=96)
GATE_UP = LoraLinear(BF16, 896, (4864, 4864), 16, feeds_silu=True)
OUT_PROJ = Projection(2048, (1024,), rank=16)


def adapted(*widths: int) -> Projection:
    """Returns an input projection with LoRA, for the fused ops."""
    return Projection(1024, widths, rank=16)


LAYERS = {
    "int4": ("quant.int4", QuantMatmul(BF16, 3072, 2048, INT4)),
    "int4, act-order": ("quant.int4", QuantMatmul(BF16, 3072, 2048, ACT_ORDER)),
    "int4, biased": ("quant.int4", QuantMatmul(BF16, 2560, 2048, INT4, bias=True)),
    "int4, 896 columns": ("quant.int4", QuantMatmul(BF16, 1152, 896, INT4)),
    "int4, odd sizes": ("quant.int4", QuantMatmul(BF16, 1144, 2040, INT4, bias=True)),
    "int8": ("quant.int8", QuantMatmul(BF16, 3072, 2048, Int8())),
    "fp8": ("quant.fp8", QuantMatmul(BF16, 3072, 2048, FP8)),
    "fp8 in float16": ("quant.fp8", QuantMatmul(FP16, 3072, 2048, FP8)),
    "fp8, odd sizes": ("quant.fp8", QuantMatmul(BF16, 1144, 2040, FP8)),
    "mxfp4, odd sizes": ("quant.mxfp4", QuantMatmul(BF16, 1144, 2048, MXFP4)),
    "nvfp4": ("quant.nvfp4", QuantMatmul(BF16, 3072, 2048, Nvfp4())),
    **{
        name: (f"quant.{name}", QuantMatmul(BF16, 1024, 1024, codec()))
        for name, codec in CODECS.items()
        if not codec.pads  # ggml's formats
    },
    "experts": ("experts", MIXTRAL),
    "adapted experts": ("experts", replace(MIXTRAL, adapted=True)),
    "int4 experts": ("experts", replace(MIXTRAL, formats=(INT4, INT4))),
    "act-order experts": ("experts", replace(MIXTRAL, formats=(ACT_ORDER, ACT_ORDER))),
    "fp8 experts": ("experts", replace(MIXTRAL, formats=(FP8, FP8))),
    "gpt-oss": ("experts", GPT_OSS),
    "e4m3 decode": ("paged_attention.decode", replace(LLAMA, cache_dtype=E4M3)),
    "e4m3 prefill": ("paged_attention.prefill", replace(LLAMA, cache_dtype=E4M3)),
    "e4m3 store": ("paged_attention.store", replace(LLAMA, cache_dtype=E4M3)),
    "e5m2 decode": ("paged_attention.decode", replace(LLAMA, cache_dtype=E5M2)),
    "decode": ("paged_attention.decode", LLAMA),
    "prompt": ("paged_attention.prompt", LLAMA),
    "gathered decode": ("paged_attention.decode", WIDE),
    "sliding decode": ("paged_attention.decode", SLIDING),
    "chunked prefill": ("paged_attention.prefill", replace(WIDE, chunk=8192, page_size=64)),
    "capped decode": ("paged_attention.decode", PagedAttention(BF16, 8, 4, 256, 256, cap=50.0, page_size=64)),
    "drafts": ("paged_attention.verify", replace(LLAMA, drafts=4)),
    "attention.dense": ("attention.dense", Attention(BF16, 12, 128)),
    "attention.packed": ("attention.packed", Attention(BF16, 12, 128)),
    "attention.chunk": ("attention.chunk", Attention(BF16, 12, 128)),
    "narrow attention": ("attention.dense", Attention(BF16, 12, 64)),
    "fused.norm": ("fused.norm", FusedNorm(BF16, 896, 0.0, Projection.of(4864, (896,), INT4, rank=16), 1)),
    "fused.swiglu": ("fused.swiglu", FusedSwiglu(BF16, 1024, 1.0, OUT_PROJ, 1, adapted(4864, 4864))),
    "fused.qkv": ("fused.qkv", FusedQkv(BF16, 1024, 0.0, OUT_PROJ, 1, adapted(2048, 1024, 1024), 128, 128, True, 0.0)),
    "gated fused.qkv": (
        "fused.qkv",
        FusedQkv(BF16, 1024, 1.0, OUT_PROJ, 1, adapted(4096, 512, 512), 256, 64, qk_shift=1.0, gated=True),
    ),
    "fused.gdn": ("fused.gdn", FusedGdn(BF16, 1024, 1.0, OUT_PROJ, 2, adapted(*[2048] * 4), adapted(16, 16))),
    "fused.moe": (
        "fused.moe",
        FusedMoe(BF16, 2048, 1.0, None, 1, Projection(2048, (256,)), Projection(2048, (512, 512))),
    ),
    "norm.rms": ("norm.rms", Norm(BF16, 896)),
    "norm.add_rms": ("norm.add_rms", ResidualNorm(BF16, 2560, 1.0)),
    "silu": ("activation", Activation(BF16, 4864)),
    "gelu_tanh": ("activation", Activation(BF16, 6912, "gelu_tanh")),
    "rope": ("rope", Rope(BF16, (32, 8), 64, (3072, 3072), True, FP32, 64)),
    "mrope": ("mrope", MultimodalRope(BF16, (16, 2), 128, (2560, 2560), True, FP32, (16, 24, 24), False)),
    "qk_norm_rope": ("qk_norm_rope", NormedRope(BF16, (16, 8), 128, (4096, 4096), True, FP32, 128)),
    "embedding": ("embedding", QuantEmbedding(BF16, 49152, 576, Int8())),
    "embedding, act-order": ("embedding", QuantEmbedding(BF16, 49152, 2048, ACT_ORDER)),
    "kv_cache": ("kv_cache", KvStore(BF16, 512)),
    "lora.linear": ("lora.linear", LoraLinear(BF16, 896, (896, 128, 128), 16)),
    "lora.linear in float16": ("lora.linear", LoraLinear(FP16, 896, (896, 128, 128), 16)),
    "lora.swiglu": ("lora.swiglu", GATE_UP),
    "lora.embedding": ("lora.embedding", LoraEmbedding(BF16, 151936, 896, 16)),
    "expert_lora.add": ("expert_lora.add", ADAPTED_EXPERTS),
    "expert_lora.align": ("expert_lora.align", ADAPTED_EXPERTS),
    "expert_lora.token_slots": ("expert_lora.token_slots", ADAPTED_EXPERTS),
    "moe.route": ("moe.route", Router(BF16, 128, 8)),
    "moe.select": ("moe.select", Selector(BF16, 256, 8, Rule("sigmoid", groups=8, kept=4), FP32)),
    "moe.align": ("moe.align", Experts(BF16, 128, 8, 2048, 768)),
    "moe.sum": ("moe.sum", Experts(BF16, 128, 8, 2048, 768)),
    "sampling": ("sampling", Vocabulary(FP32, 32000)),
    **{f"conv.{name}": (f"conv.{name}", CONVOLUTION) for name in ("decode", "prefill", "verify")},
    **{f"gdn.{name}": (f"gdn.{name}", DELTA) for name in ("decode", "buffered", "step", "verify", "prefill")},
    **{f"dit.{name}": (f"dit.{name}", DIT) for name in ("qk_norm_rope", "silu_mul", "norm_modulate", "gated_residual")},
}
