"""An `sgl_kernel` that this machine cannot use gives way to the stand-in, and no default of SGLang's needs one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.harness import TOLERANCE, in_child, models, serve
from tests.harness.arguments import resolved

pytestmark = pytest.mark.simulator

INTEL_S = Path(__file__).with_name("dummy_wheel")
CHOOSE = """
import sys, torch
from sglang_xpu import integration, simulator
from sglang_xpu.integration.core import stand_in
simulator.fit(getattr(simulator, sys.argv[1]))
integration.activate()
import sgl_kernel
print(stand_in.description(), sgl_kernel.rmsnorm.__module__)
"""


def on_path(folder):
    return {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(folder)])}


def wheel(folder, name, source, *binaries):
    """With the files that the real one has."""
    files = {"sgl_kernel/__init__.py": source, **{f"sgl_kernel/{binary}": "" for binary in binaries}}
    files[f"{name.replace('-', '_')}-0.4.12.dist-info/METADATA"] = f"Name: {name}\nVersion: 0.4.12\n"
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def cuda_s(folder):
    return wheel(folder, "sglang-kernel", "import os; os._exit(127)", "sm90/common_ops.abi3.so")


def for_another_torch(folder):
    return wheel(folder, "sglang-kernel-xpu", "raise ImportError('undefined symbol: _ZN3c10')", "common_ops.abi3.so")


@pytest.mark.parametrize(
    ("make", "card", "words"),
    [
        (cuda_s, "B580", "CUDA's sglang-kernel 0.4.12 is installed"),
        (for_another_torch, "B580", "does not load under torch"),
        (lambda folder: INTEL_S, "A770", "has no kernels for Intel(R) Arc(TM) A770"),
    ],
)
def test_a_wheel_that_cannot_be_used_is_named_and_passed_over(make, card, words, tmp_path):
    command = [sys.executable, "-c", CHOOSE, card]
    done = subprocess.run(command, env=os.environ | on_path(make(tmp_path)), capture_output=True, text=True)
    assert words in done.stdout and done.stdout.endswith(".stand_in\n"), done.stderr


@pytest.mark.full
def test_the_server_starts_beside_cuda_s_wheel(tmp_path):
    with serve(models.llama(), env=on_path(cuda_s(tmp_path)), fresh=True) as engine:
        assert engine.compare([None]).error < TOLERANCE
        assert "a stand-in for sgl_kernel (CUDA's sglang-kernel 0.4.12" in engine.log


def gpt_oss():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return models.tiny(
        transformers.GptOssConfig(**models.SIZES, **experts, head_dim=64, sliding_window=128, dtype="bfloat16")
    )


def llama4():
    experts = {"num_local_experts": 2, "intermediate_size_mlp": 64}
    return models.tiny(transformers.Llama4TextConfig(**models.SIZES, **experts, head_dim=16, pad_token_id=0))


@pytest.mark.parametrize(
    ("model", "options"), [(gpt_oss, {}), (llama4, {}), (models.llama, {"enable_deterministic_inference": True})]
)
def test_sglang_s_default_attention_needs_no_wheel(model, options):
    insisting = {"SGLANG_XPU_INSIST": "1"}  # Llama 4 without a tower is refused for another reason
    values, _ = in_child(resolved, "Engine", model(), options, ["attention_backend", "page_size"], env=insisting)
    assert values == {"attention_backend": "triton", "page_size": 64}


@pytest.mark.parametrize(
    ("model", "options", "tolerance"),
    [
        pytest.param(gpt_oss, {"dtype": "bfloat16"}, 0.15, marks=pytest.mark.full),
        (models.llama, {"enable_deterministic_inference": True}, TOLERANCE),
    ],
)
def test_those_launches_are_served(model, options, tolerance):
    with serve(model(), **options) as engine:
        assert engine.compare([None]).error < tolerance
