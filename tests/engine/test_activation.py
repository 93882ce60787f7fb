"""When the plugin is active, what it says, and whose choice wins."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import DEVICE, TOLERANCE, EngineError, in_child, models, plain_environment, serve
from tests.harness.arguments import resolved

UNTOUCHED = """
import importlib.util, json, sys
from sglang_xpu import integration
answers = [integration.activate(), integration.register()]
ours = [name for name in sys.modules if name.startswith(("sglang_xpu.ops", "sglang_xpu.providers"))]
triton = "triton" in sys.modules

from sglang.srt.arg_groups.choices import LORA_BACKEND_CHOICES
from sglang.srt.platforms import current_platform
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
load_plugins()
print(json.dumps({
    "answers": answers,
    "triton": triton,
    "ours": ours + [name for name in sys.modules if name.startswith(("sglang_xpu.ops", "sglang_xpu.integration."))],
    "hooks": sorted(HookRegistry._patched),
    "backend": "xpu" in LORA_BACKEND_CHOICES,
    "stand-in": importlib.util.find_spec("sgl_kernel") is not None,
    "platform": type(current_platform).__name__,
}))
"""
NOTHING = {"answers": [None, None], "ours": [], "hooks": [], "backend": False, "stand-in": False}


def what_we_changed(environment):
    done = subprocess.run([sys.executable, "-c", UNTOUCHED], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "sglang-xpu" not in done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.simulator
def test_with_no_xpu_nothing_changes():
    assert what_we_changed(plain_environment()) == NOTHING | {"triton": False, "platform": "SRTPlatform"}


@pytest.mark.simulator
def test_disabled_nothing_changes():
    found = what_we_changed(os.environ | {"SGLANG_XPU_DISABLE": "1"})
    del found["triton"]  # the simulator imports it
    assert found == NOTHING | {"platform": "XpuSRTPlatform"}


LORA = {"enable_lora": True, "max_lora_rank": 8}


@pytest.mark.parametrize(
    ("route", "given", "backend"),
    [
        ("command line", None, "xpu"),
        ("command line", "csgmv", "csgmv"),
        ("Engine", None, "xpu"),
        ("Engine", "csgmv", "csgmv"),
        ("ServerArgs", None, "csgmv"),
        ("ServerArgs", "xpu", "xpu"),
    ],
)
def test_the_user_s_back_end_is_kept(route, given, backend):
    values, log = in_child(resolved, route, models.llama(), LORA | ({"lora_backend": given} if given else {}))
    assert values == {"lora_backend": backend, "sampling_backend": "xpu"}
    assert ("built beforehand" in log) == (route == "ServerArgs" and not given)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (LORA | {"lora_backend": "triton_v2"}, "triton_v2 runs only on CUDA"),
        ({"attention_backend": "intel_xpu"}, "--attention-backend intel_xpu needs Intel's sgl_kernel"),
        ({"dwdp_size": 2, "tp_size": 2}, "--dwdp-size 2 runs only on CUDA"),
        ({"dwdp_size": 4}, "--dwdp-size 4 runs only on CUDA"),
    ],
)
def test_what_cannot_work_is_refused_with_the_arguments(options, message):
    with pytest.raises(EngineError, match=f"ValueError: .*{message}"):
        in_child(resolved, "command line", models.llama(), options)


def as_another_version():
    import sglang

    sglang.__version__ = "1.1.0"


def test_one_line_says_what_is_active_and_another_version_is_a_warning():
    with serve(models.llama(), setup=as_another_version) as engine:
        assert engine.compare([None]).error < TOLERANCE
        lines = engine.log.splitlines()
    (active,) = [line for line in lines if "is active" in line]
    assert "LoRA backend xpu" in active and "a stand-in for sgl_kernel" in active and "triton for" in active
    assert ("the faster of onednn and triton for quant" in active) == (DEVICE == "xpu")
    (warning,) = [line for line in lines if "sglang-xpu supports" in line]
    assert "1.0.1" in warning and "1.1.0" in warning


@pytest.mark.full
@pytest.mark.simulator
def test_with_intel_s_wheel_there_is_no_stand_in():
    """SGLang is imported anew and spawns its workers here, as it does for a user."""
    wheel, model = Path(__file__).with_name("dummy_wheel"), models.llama()
    env = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(wheel)])}
    with serve(model, adapters={"a": models.adapter(model)}, env=env, fresh=True) as engine:
        result = engine.compare(["a", None])
        assert engine.compare([None], new_tokens=1).error < TOLERANCE  # with an adapter, the activation is folded in
        (called,) = engine.in_workers(lambda scheduler: sys.modules["sgl_kernel"].CALLED)
        assert "Intel's sgl_kernel" in engine.log
        assert engine.get_server_info()["sampling_backend"] == "xpu"
        families = {name.partition(".")[0] for name in engine.since_launch().ops}
    assert result.error < TOLERANCE < result.effect
    assert called == {"rmsnorm", "fused_add_rmsnorm", "silu_and_mul"}
    assert families == {"lora", "rope", "paged_attention", "fused"}
