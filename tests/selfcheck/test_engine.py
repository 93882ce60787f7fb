"""The self-check inside the real engine."""

import dataclasses

import pytest
import torch

from sglang_xpu.ops.models import Model
from tests.harness import DTYPE, TOLERANCE, EngineError, models, serve
from tests.selfcheck import faults


def _describe(scheduler):
    from sglang_xpu.host.model_sizes import describe

    return describe(scheduler.tp_worker.model_runner)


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
    selfcheck.ensure = lambda model, names: None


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
        sizes = {"intermediate": 128 // ranks, "heads": 4 // ranks, "kv_heads": 2 // ranks, "head_size": 16}
        qkv, gate_up = (64 // ranks, 32 // ranks, 32 // ranks), (128 // ranks,) * 2
        block = [(64, qkv), (64 // ranks, (64,)), (64, gate_up), (128 // ranks, (64,))]
        sizes["lora_layers"] = (*block, (64, (256 // ranks,)))
        sizes["lora_embedding"] = False
        right = Model("", getattr(torch, DTYPE), hidden=64, rotary=16, vocab=256, lora_rank=8, lora_slots=3, **sizes)
        assert [dataclasses.replace(found, name="") for found in engine.in_workers(_describe)] == [right] * ranks
        assert engine.log.count("lora.linear=triton") == ranks
