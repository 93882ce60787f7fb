"""Kernels broken on purpose: what the self-check makes of each."""

import logging
import logging.handlers
import os
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from sglang_xpu import providers
from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.ops.norm.spec import Norm
from sglang_xpu.ops.rope.spec import Rope
from sglang_xpu.providers import selfcheck
from sglang_xpu.providers.selfcheck import checker
from sglang_xpu.weights.codecs.int4 import Int4
from tests.harness import EngineError, faults, in_child

SMALL = (
    Norm(torch.float16, 64),
    Activation(torch.float16, 96),
    Rope(torch.float16, (2, 1), 32, (128, 128), True, torch.float32, rotary=32),
)


def _start(names, model, prepare):
    faults.plant()
    if prepare:
        prepare()
    records = logging.handlers.BufferingHandler(1000)
    logging.getLogger("sglang_xpu").addHandler(records)
    logging.getLogger("sglang_xpu").setLevel(logging.INFO)
    selfcheck.ensure(model, names)
    return SimpleNamespace(
        served={name: providers.choice(name).provider for name in names},
        warnings=[record.getMessage() for record in records.buffer if record.levelno == logging.WARNING],
        cases_run=records.buffer[-1].args[1],
        ordinary=launch._ordinary,
        children=len(psutil.Process().children()),
    )


@pytest.fixture
def start(tmp_path):
    def start(planted, names, model=SMALL, strict=False, prepare=None, cache=tmp_path):
        return in_child(_start, names, model, prepare, env=faults.environment(planted, cache, strict))

    return start


def test_a_failure_is_saved_and_repeated_and_stops_a_strict_launch(start):
    planted, names = "norm.rms=nan,rope=uncompilable", ["norm.rms", "rope", "activation"]
    first, second = start(planted, names), start(planted, names)
    assert first.served == second.served == {"norm.rms": "torch", "rope": "torch", "activation": "triton"}
    assert first.warnings == second.warnings
    assert "norm.rms" in first.warnings[0] and "NaN" in first.warnings[0]
    assert "rope" in first.warnings[1] and "planted" in first.warnings[1]
    assert first.cases_run > 0 == second.cases_run == first.children
    with pytest.raises(EngineError, match=r"norm\.rms failed the self-check.*SGLANG_XPU_STRICT"):
        start(planted, names, strict=True)


@pytest.mark.full
def test_only_new_shapes_are_checked(start):
    names = ["norm.rms", "activation"]
    assert start("", names).cases_run == 2
    assert start("", names, model=(*SMALL, Activation(torch.float16, 80))).cases_run == 1


def _be_impatient():
    checker.CASE_LIMIT = 3


@pytest.mark.full
@pytest.mark.simulator  # a GPU is shared with other tests
def test_a_kernel_that_hangs_is_replaced(start):
    outcome = start("activation=hang", ["activation"], prepare=_be_impatient)
    assert outcome.served == {"activation": "torch"} and outcome.children == 0
    assert "activation" in outcome.warnings[0] and "hung" in outcome.warnings[0]


@pytest.mark.parametrize("planted", ["rope=direct", pytest.param("launcher", marks=pytest.mark.gpu)])
def test_a_broken_direct_launch_gives_way_to_the_ordinary_one(start, planted):
    outcome = start(planted, ["rope", "activation"])
    assert outcome.served == {"rope": "triton", "activation": "triton"} and outcome.ordinary
    assert len(outcome.warnings) == 1 and "ordinary launch" in outcome.warnings[0]


@pytest.mark.simulator
def test_onednn_is_tried_at_the_model_s_real_shapes(start):
    narrow, wide = (QuantMatmul(torch.bfloat16, outputs, 128, Int4(128)) for outputs in (1024, 1040))
    outcome = start("onednn=wide", ["quant.int4"], model=(narrow, wide))
    assert outcome.served == {"quant.int4": "triton"}
    (warning,) = outcome.warnings
    assert "onednn implementation of quant.int4 failed the self-check" in warning and "outputs=1040" in warning


def _choose_torch():
    os.environ["SGLANG_XPU_PROVIDER"] = "torch"


def _choose_torch_and_insist():
    os.environ.update(SGLANG_XPU_PROVIDER="torch", SGLANG_XPU_INSIST="1")


@pytest.mark.full
def test_a_wrong_fallback_stops_the_launch_unless_the_user_insists(start):
    with pytest.raises(EngineError, match=r"torch implementation of rope failed the self-check.*SGLANG_XPU_INSIST"):
        start("rope=wrong_in_torch", ["rope"], prepare=_choose_torch)
    outcome = start("rope=wrong_in_torch", ["rope"], prepare=_choose_torch_and_insist)
    assert outcome.served == {"rope": "torch"} and "ANSWERS MAY BE WRONG" in outcome.warnings[0]


def _lose_python():
    sys.executable = "/bin/false"


def test_a_child_that_cannot_start_leaves_torch_serving_and_nothing_saved(start, tmp_path):
    outcome = start("", ["rope"], prepare=_lose_python)
    assert outcome.served == {"rope": "torch"} and len(outcome.warnings) == 1
    assert "could not start" in outcome.warnings[0] and "next start checks again" in outcome.warnings[0]
    assert not list(tmp_path.rglob("selfcheck-*"))


@pytest.mark.parametrize("fault", ["no_compiler", pytest.param("no_memory", marks=pytest.mark.full)])
def test_a_fault_of_the_machine_is_not_saved_as_the_kernel_s(start, fault):
    broken = start(f"rope={fault}", ["rope"])
    assert broken.served == {"rope": "torch"} and "the next start checks again" in broken.warnings[0]
    mended = start("", ["rope"])
    assert mended.served == {"rope": "triton"} and not mended.warnings
