"""The choice between oneDNN's int4 matmul and ours, for each range of rows."""

import contextlib
import logging
import logging.handlers
from types import SimpleNamespace

import pytest
import torch

from sglang_xpu import providers
from sglang_xpu.child import Hung
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.fused.spec import FusedSwiglu, Projection
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.providers import by_rows, onednn, timing
from sglang_xpu.weights.codecs.int4 import Int4
from tests.harness import faults, in_child

pytestmark = pytest.mark.simulator

OP, INT4, HALF = onednn.OP, Int4(128), torch.float16
ASKED = (1, 2, 16, 17, 64, 65, 100_000)


def specs(hidden=128):
    """As in an engine, the fused op's spec names a codec only where our kernels multiply."""
    codec = INT4 if providers.choice(OP, 1).provider == "triton" else None
    fused = FusedSwiglu(HALF, hidden, 0.0, None, 1, Projection.of(hidden, (32, 32), codec))
    return QuantMatmul(HALF, 64, hidden, INT4, bias=False), fused


def ours_up_to_64(rows):
    return (1.0, 2.0) if rows <= 64 else (2.0, 1.0)


def ours_within_the_noise(rows):
    return 0.99, 1.0


def hanging(rows):
    raise Hung(1)


def _start(seconds, hidden):
    """`seconds(rows)` stands for the subprocess's times. With None, the real subprocess runs."""
    faults.plant()
    timed, records = [], logging.handlers.BufferingHandler(1000)
    logging.getLogger("sglang_xpu").addHandler(records)
    by_rows._can_time = lambda: True
    if seconds:
        child = SimpleNamespace(hold=lambda *_: None, call=lambda _, rows: timed.append(rows) or seconds(rows))
        by_rows.Child = lambda limit: contextlib.nullcontext(child)
    else:
        by_rows.ROWS = 1, 32
    by_rows.choose(lambda: specs(hidden), graphs=False)
    return SimpleNamespace(
        served=[providers.choice(OP, rows).provider for rows in ASKED],
        winners=providers.preferred_by_rows(OP),
        fused=providers.choice("fused.swiglu").provider,
        timed=timed,
        warnings=[record.getMessage() for record in records.buffer if record.levelno == logging.WARNING],
    )


@pytest.fixture
def start(tmp_path):
    def start(seconds, planted="", hidden=128, **variables):
        return in_child(_start, seconds, hidden, env=faults.environment(planted, tmp_path) | variables)

    return start


def test_each_range_gets_the_faster_one_and_a_later_start_times_nothing(start):
    first, later = start(ours_up_to_64), start(hanging)
    assert first.served == later.served == ["triton"] * 5 + ["onednn"] * 2
    assert (first.timed, later.timed, later.warnings) == (list(by_rows.ROWS), [], [])


@pytest.mark.full
def test_another_model_is_timed_again_and_ours_must_win_clearly(start):
    start(ours_up_to_64)
    other_model = start(ours_within_the_noise, hidden=256)
    assert other_model.timed and set(other_model.served) == {"onednn"}


@pytest.mark.parametrize("op", [OP, "fused.swiglu"])
def test_onednn_serves_where_ours_is_faster_but_wrong(start, op):
    outcome = start(ours_up_to_64, planted=f"{op}=nan")
    assert set(outcome.served) == {"onednn"} and not outcome.timed
    (warning,) = outcome.warnings
    assert f"{op} failed the self-check" in warning and "oneDNN computes every int4 matmul" in warning
    assert outcome.fused == "triton"  # the fusions around oneDNN's matmul have a check of their own


@pytest.mark.full
def test_a_hang_leaves_onednn_serving_and_is_not_saved(start):
    outcome = start(hanging)
    assert set(outcome.served) == {"onednn"} and "it hung" in outcome.warnings[0]
    assert "triton" in start(ours_up_to_64).served


@pytest.mark.parametrize("provider", ["onednn", "triton"])
def test_the_user_s_choice_stands(start, provider):
    outcome = start(ours_up_to_64, SGLANG_XPU_PROVIDER=f"{OP}={provider}")
    assert set(outcome.served) == {provider} and not outcome.timed


@pytest.mark.full
def test_the_subprocess_times_both(start):
    """The interpreter is far slower than the imitation of oneDNN."""
    outcome = start(None)
    assert outcome.winners == {1: "onednn", 32: "onednn"} and not outcome.warnings


def _kernels_timed(rows):
    """Returns the kernels that each side launches, with "onednn" for that matmul."""
    sides, launched = [], []

    def record(calls, graph):
        launched.clear()
        with launch.intercept(lambda each: launched.append(each.kernel.name)):
            calls[0]()
        sides.append(set(launched))
        return 1.0

    def rival(x, weight):
        launched.append("onednn")
        return onednn.linear(x, weight)

    timing.seconds = record
    providers.prefer_by_rows(OP, {1: "triton"})
    contest = by_rows.Contest(specs(), "onednn", False, 0, {})
    contest._rival = rival
    contest.seconds(rows)
    return sides


def test_small_batches_are_timed_as_whole_fused_ops():
    ours, theirs = in_child(_kernels_timed, 4)
    assert "onednn" in theirs - ours and any(name.startswith("fused") for name in ours & theirs)
    ours, theirs = in_child(_kernels_timed, 32)
    assert theirs == {"onednn"} and not any(name.startswith("fused") for name in ours)


def test_the_log_gives_the_ranges():
    winners = {1: "triton", 8: "triton", 64: "onednn", 256: "triton"}
    assert by_rows.describe(winners) == "triton's up to 8 rows, then onednn's up to 64 rows, then triton's"
    assert by_rows.describe({1: "onednn", 8: "onednn"}) == "onednn's"
