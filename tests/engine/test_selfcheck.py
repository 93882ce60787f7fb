"""The self-check inside the real engine."""

import pytest
import torch

from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.fused.spec import FusedNorm, FusedQkv, FusedSwiglu, Projection
from sglang_xpu.ops.kv_cache.spec import KvStore
from sglang_xpu.ops.lora.spec import LoraLinear
from sglang_xpu.ops.norm.spec import Norm, ResidualNorm
from sglang_xpu.ops.paged_attention.spec import PagedAttention
from sglang_xpu.ops.rope.spec import Rope
from sglang_xpu.ops.sampling.spec import Vocabulary
from sglang_xpu.providers.tuned import ModelSizes
from tests.harness import DTYPE, TOLERANCE, EngineError, faults, inside, models, serve


def test_the_server_answers_rightly_with_a_wrong_kernel_and_one_that_crashes(tmp_path):
    model, planted = models.llama(), "activation=wrong,rope=crash"
    with serve(model, setup=faults.plant, env=faults.environment(planted, tmp_path)) as engine:
        with engine.recording() as ran:
            assert engine.compare([None]).error < TOLERANCE
        assert ran.ops["activation"] and ran.ops["rope"] and ran.kernels["rms_norm"] and not ran.kernels["sabotage"]
        assert "triton implementation of activation failed the self-check: it is wrong" in engine.log
        assert "triton implementation of rope failed the self-check" in engine.log
        assert "torch serves rope instead" in engine.log
    strict = faults.environment(planted, tmp_path, strict=True)
    with pytest.raises(EngineError, match="SGLANG_XPU_STRICT stops"), serve(model, setup=faults.plant, env=strict):
        pass


def _plant_and_skip_the_check():
    from sglang_xpu.providers import selfcheck

    faults.plant()
    selfcheck.ensure = lambda *args: None


@pytest.mark.full
def test_unchecked_the_same_kernel_does_give_wrong_answers(tmp_path):
    env = faults.environment("activation=wrong", tmp_path)
    with serve(models.llama(), setup=_plant_and_skip_the_check, env=env) as engine:
        assert engine.compare([None]).error > 2 * TOLERANCE


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.simulator, pytest.mark.full])])
def test_each_rank_checks_its_own_share_of_the_model(ranks):
    model = models.llama()
    adapter = models.adapter(model, target_modules=[*models.LINEAR, "lm_head"])
    with serve(model, adapters={"a": adapter}, max_device_loras=3, tp_size=ranks) as engine:
        dtype, queries, keys, inner = getattr(torch, DTYPE), 64 // ranks, 32 // ranks, 128 // ranks
        strides = (queries + 2 * keys,) * 2
        right = {
            ModelSizes(dtype, hidden=64, heads=4 // ranks, kv_heads=2 // ranks, head_size=16, vocab=256),
            Norm(dtype, 64),
            ResidualNorm(dtype, 64),
            Activation(dtype, inner),
            Rope(dtype, (4 // ranks, 2 // ranks), 16, strides, True, torch.float32, rotary=16),
            KvStore(dtype, keys),
            Vocabulary(torch.float32, 256),
            PagedAttention(dtype, 4 // ranks, 2 // ranks, 16, 16, page_size=64),
            LoraLinear(dtype, 64, (queries, keys, keys), 8),
            LoraLinear(dtype, queries, (64,), 8),
            LoraLinear(dtype, 64, (inner, inner), 8, feeds_silu=True),
            LoraLinear(dtype, inner, (64,), 8),
            LoraLinear(dtype, 64, (256 // ranks,), 8),
        }
        if ranks == 1:
            qkv_proj, o_proj = Projection(64, (64, 32, 32), rank=8), Projection(64, (64,), rank=8)
            gate_up_proj, down_proj = Projection(64, (128, 128), rank=8), Projection(128, (64,), rank=8)
            right |= {
                FusedQkv(dtype, 64, 0.0, None, 0, qkv_proj, head_size=16, rotary=16),
                FusedQkv(dtype, 64, 0.0, down_proj, 1, qkv_proj, head_size=16, rotary=16),
                FusedSwiglu(dtype, 64, 0.0, o_proj, 1, gate_up_proj),
                FusedNorm(dtype, 64, 0.0, down_proj, 1),
            }
        assert list(map(set, engine.in_workers(inside.specs))) == [right] * ranks
        assert engine.log.count("lora.linear=triton") == ranks
