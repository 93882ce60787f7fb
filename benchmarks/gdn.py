"""The gated delta kernels beside the fastest of SGLang's Triton kernels: python -m benchmarks.gdn"""

import argparse
import dataclasses
import functools
import json
from pathlib import Path

from sglang.kernels.ops.attention import triton_gdn_fused_proj as projections
from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule
from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_gated_delta_rule_packed_decode
from sglang.kernels.ops.attention.fla.layernorm_gated import layernorm_fn
from sglang.kernels.ops.attention.linear import fused_sigmoid_gating_recurrent as shared
from sglang.kernels.ops.attention.linear.fused_gdn_gating import fused_gdn_gating
from sglang.kernels.ops.attention.linear.fused_recurrent_linear_replayssm import fused_recurrent_linear_replayssm_decode
from sglang.kernels.ops.mamba.causal_conv1d_triton import CausalConv1dOp, causal_conv1d_update
from sglang.srt.hardware_backend.xpu.kernels.fla import fused_sigmoid_gating_recurrent as fork

from benchmarks import _gdn_layer as ours
from benchmarks._gdn_layer import CHANNELS, HEADS, KEY_HEADS, SIZE
from benchmarks._rig import describe_rig
from sglang_xpu.bench import timing


def packed(x, qkv, a, b, function=fused_recurrent_gated_delta_rule_packed_decode, **more):
    out = qkv.new_empty(len(qkv), 1, HEADS, SIZE)
    weights = {"A_log": x.log_rate, "dt_bias": x.bias, "scale": SIZE**-0.5, "use_qk_l2norm_in_kernel": True}
    function(mixed_qkv=qkv, a=a, b=b, initial_state=x.pool, out=out, ssm_state_indices=x.slots, **weights, **more)
    return out


def split(module, x, qkv, a, b):
    q, k, v = qkv.view(1, len(qkv), -1, SIZE).split([KEY_HEADS, KEY_HEADS, HEADS], 2)
    weights = {"A_log": x.log_rate, "dt_bias": x.bias, "softplus_beta": 1.0, "softplus_threshold": 20.0}
    state = {"initial_state_source": x.pool, "initial_state_indices": x.slots, "cu_seqlens": x.starts}
    return module.fused_sigmoid_gating_delta_rule_update(
        q=q, k=k, v=v, a=a, b=b, use_qk_l2norm_in_kernel=True, **weights, **state
    )


def replay(x, qkv, a, b):
    ring = dict(zip(("d_cache", "k_cache", "g_cache", "write_pos", "force_flush"), x.ring, strict=True))
    return packed(x, qkv, a, b, fused_recurrent_linear_replayssm_decode, **ring)


def fused_conv(x):
    sizes = {"qkv_dim": CHANNELS, "v_dim": HEADS * SIZE, "num_v_heads": HEADS, "head_v_dim": SIZE}
    arguments = x.qkvz, x.ba, x.conv_pool, x.conv_weight, None, x.slots
    return projections.fused_qkvzba_causal_conv1d_update_contiguous(*arguments, **sizes, activation="silu")


def split_conv(x):
    qkv, *rest = projections.fused_qkvzba_split_reshape_cat_contiguous(x.qkvz, x.ba, KEY_HEADS, HEADS, SIZE, SIZE)
    return causal_conv1d_update(qkv, x.conv_pool, x.conv_weight, None, "silu", conv_state_indices=x.slots), *rest


def their_step(conv, rule, x):
    qkv, z, b, a = conv(x)
    out = rule(x, qkv, a, b).view(-1, SIZE)
    return layernorm_fn(out, x.norm_weight, None, z=z.view(-1, SIZE), eps=1e-6, is_rms_norm=True)


def their_prefill(x):
    g, beta = fused_gdn_gating(x.log_rate, x.a, x.b, x.bias)
    state = {"initial_state": x.pool, "initial_state_indices": x.slots, "cu_seqlens": x.starts}
    return chunk_gated_delta_rule(x.q[None], x.k[None], x.v[None], g, beta, use_qk_l2norm_in_kernel=True, **state)


def their_conv(x, function=CausalConv1dOp().forward_triton):  # noqa: B008
    state = {"conv_states": x.conv_pool, "cache_indices": x.slots, "has_initial_state": x.resumed}
    return function(x.qkv.T, x.conv_weight, None, query_start_loc=x.starts, seq_lens_cpu=[x.length], **state)


RULES = {"packed": packed, "shared": functools.partial(split, shared), "xpu": functools.partial(split, fork)}
STEPS = {f"fused conv, {name}": functools.partial(their_step, fused_conv, rule) for name, rule in RULES.items()}
STEPS["as on an XPU"] = functools.partial(their_step, split_conv, packed)


def alone(rule):
    return lambda x: rule(x, x.qkv, x.a, x.b)


def measure(name, size, layers, graph, plugin, peers):
    def microseconds(run):
        return round(1e6 * timing.seconds([functools.partial(run, x) for x in layers], graph), 2)

    row = {"measure": name, "size": size, "graph": graph, "ours_us": microseconds(plugin)}
    row["sglang_us"] = {label: microseconds(run) for label, run in peers.items()}
    print(row, flush=True)
    return row


def rows():
    for batch in 1, 8, 32, 64, 128:
        layers = ours.cold(batch)
        for graph in (False, True) if batch <= 8 else (True,):
            yield measure("step", batch, layers, graph, ours.step, STEPS)
        yield measure("recurrent", batch, layers, True, ours.decode, {n: alone(rule) for n, rule in RULES.items()})
        if batch >= 32:
            yield measure("buffered", batch, layers, True, ours.buffered, {"replayssm": alone(replay)})
            peer = {"fused conv, replayssm": functools.partial(their_step, fused_conv, replay)}
            yield measure("buffered step", batch, layers, True, ours.buffered_step, peer)
    for tokens in 512, 4096, 32768:
        layers = [ours.Layer(1, tokens) for _ in range(32768 // tokens)]
        yield measure("prefill", tokens, layers, False, ours.prefill, {"chunked": their_prefill})
        yield measure("prefill conv", tokens, layers, False, ours.conv_prefill, {"triton": their_conv})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results") / "gdn.json")
    args = parser.parse_args()
    rig = describe_rig()
    rig |= dataclasses.asdict(timing.limits())
    print(rig)
    args.output.write_text(json.dumps(rig | {"rows": list(rows())}, indent=1) + "\n")


if __name__ == "__main__":
    main()
