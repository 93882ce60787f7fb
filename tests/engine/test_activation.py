"""When the plugin is active, what it says, and whose choice wins."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import TOLERANCE, EngineError, in_child, models, plain_environment, serve

UNTOUCHED = """
import importlib.util, json, sys
from sglang_xpu import host
answers = [host.activate(), host.register()]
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
    "ours": ours + [name for name in sys.modules if name.startswith(("sglang_xpu.ops", "sglang_xpu.host."))],
    "hooks": sorted(HookRegistry._patched),
    "back end": "xpu" in LORA_BACKEND_CHOICES,
    "stand-in": importlib.util.find_spec("sgl_kernel") is not None,
    "platform": type(current_platform).__name__,
}))
"""
NOTHING = {"answers": [None, None], "ours": [], "hooks": [], "back end": False, "stand-in": False}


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


def resolved(route, model, options):
    """The arguments as SGLang would launch with them, and what it logged on the way."""
    import io
    import logging

    import sglang
    from sglang.srt.arg_groups.model_override_base import resolved_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs, prepare_server_args

    class Unlaunched(sglang.srt.entrypoints.engine.Engine):
        @classmethod
        def _launch_subprocesses(cls, server_args, **others):
            raise StopIteration(server_args)

    log = io.StringIO()
    logging.getLogger("sglang_xpu").addHandler(logging.StreamHandler(log))
    options = {"model_path": model, **options}
    try:
        if route == "command line":
            load_plugins()
            flags = [(f"--{name.replace('_', '-')}", value) for name, value in options.items()]
            arguments = prepare_server_args([str(word) for flag in flags for word in flag if word is not True])
        else:
            Unlaunched(**options if route == "Engine" else {"server_args": ServerArgs(**options)})
    except StopIteration as stop:
        arguments = stop.value
    arguments.resolve_once()
    view = resolved_view(arguments)
    return {name: getattr(view, name) for name in ("lora_backend", "sampling_backend")}, log.getvalue()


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
    assert values == {"lora_backend": backend, "sampling_backend": "pytorch"}
    assert ("built beforehand" in log) == (route == "ServerArgs" and not given)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (LORA | {"lora_backend": "triton_v2"}, "triton_v2 runs only on CUDA"),
        ({"attention_backend": "intel_xpu"}, "--attention-backend intel_xpu needs sgl_kernel"),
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


def with_a_changed_seam():
    from sglang.srt.lora.backend.base_backend import BaseLoRABackend

    as_another_version()
    BaseLoRABackend.prepare_lora_batch = lambda self, batch: None


def test_one_line_says_what_is_active_and_another_version_is_a_warning():
    with serve(models.llama(), setup=as_another_version) as engine:
        assert engine.compare([None]).error < TOLERANCE
        lines = engine.log.splitlines()
    (active,) = [line for line in lines if "is active" in line]
    assert "LoRA back end xpu" in active and "a stand-in for sgl_kernel" in active and "triton for" in active
    (warning,) = [line for line in lines if "sglang-xpu supports" in line]
    assert "1.0.1" in warning and "1.1.0" in warning


def test_a_seam_that_differs_stops_the_launch():
    with pytest.raises(EngineError) as caught, serve(models.llama(), setup=with_a_changed_seam):
        pass
    for words in ("SGLang 1.1.0", "prepare_lora_batch: it takes (self, batch)", "is 1.0.1", "SGLANG_XPU_DISABLE=1"):
        assert words in str(caught.value.cause)


def test_a_seam_that_differs_leaves_every_other_unapplied():
    def applied():
        from sglang.srt.arg_groups.choices import LORA_BACKEND_CHOICES
        from sglang.srt.plugins import load_plugins
        from sglang.srt.plugins.hook_registry import HookRegistry

        with_a_changed_seam()
        load_plugins()
        return HookRegistry._patched, "xpu" in LORA_BACKEND_CHOICES

    assert in_child(applied) == (set(), False)


def test_a_hook_that_sglang_fails_to_apply_stops_the_launch():
    def failing():
        from sglang.srt.plugins.hook_registry import HookRegistry

        apply = HookRegistry._apply_target
        HookRegistry._apply_target = lambda target, hooks: 1 / 0 if "add_cli_args" in target else apply(target, hooks)

    with pytest.raises(EngineError, match="add_cli_args: SGLang did not apply"), serve(models.llama(), setup=failing):
        pass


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
        assert engine.get_server_info()["sampling_backend"] == "intel_xpu"
        families = {name.partition(".")[0] for name in engine.since_launch().ops}
    assert result.error < TOLERANCE < result.effect
    assert called == {"rmsnorm", "fused_add_rmsnorm", "silu_and_mul", "store_cache_xpu"}
    assert families == {"lora", "rope"}
