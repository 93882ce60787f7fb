"""SGLang's device timer and scripted runtime, on the XPU path."""

import importlib
import multiprocessing
import sys
from unittest import mock

import pytest

from tests.harness import in_child, models, serve
from tests.harness.engine import DEFAULTS

pytestmark = pytest.mark.simulator


def test_the_device_timer_reports_each_forward_pass():
    def with_timer():
        from sglang.srt.managers.scheduler_components import metrics_reporter

        metrics_reporter.ENABLE_METRICS_DEVICE_TIMER = True  # read from the environment at import

    def listen(scheduler):
        scheduler.timed = []
        timer = scheduler.metrics_reporter.forward_pass_device_timer
        timer._reporters.append(lambda t, category: scheduler.timed.append((category, t)))

    with serve(models.llama(), setup=with_timer, disable_overlap_schedule=True) as engine:
        engine.in_workers(listen)
        engine.compare([None], new_tokens=3)
        (timed,) = engine.in_workers(lambda scheduler: scheduler.timed)
    assert [category for category, _ in timed] == ["extend", "decode", "decode"]
    assert all(seconds > 0 for _, seconds in timed)


def chunked_prefill(context):
    """A script. It runs in the scheduler, which takes one step at each `yield`."""
    from sglang.test.scripted_runtime.context import radix

    cache = context.scheduler.tree_cache
    assert radix.get_node_lock_ref.__wrapped__(cache, cache.root_node_handle()) > 0, "SGLang no longer needs our seam"
    request = context.start_req(prompt_len=40, max_new_tokens=2, ignore_eos=True)
    on_the_root, below_it, chunking = [], [], False
    for _ in range(100):
        yield
        if request.finished:
            break
        if request.req is not None and request.req.last_node is not None:
            (on_the_root if request.req.last_node == cache.root_node_handle() else below_it).append(request.lock_refs)
        chunking |= request.is_chunking
    assert request.finished and chunking and request.chunks_done == 3
    assert set(on_the_root) == {0}, on_the_root
    assert below_it and min(below_it) > 0, below_it


def run_script(model, extra):
    sys.modules["datasets"] = mock.Mock(__spec__=mock.Mock())  # SGLang's test utilities import it for benchmarks
    from sglang.test.scripted_runtime.http_server import ScriptedHttpServer

    del sys.modules["datasets"]
    importlib.reload(
        importlib.import_module("sglang_xpu.integration.fixes.scripted_runtime")
    )  # the fork server's is stale
    multiprocessing.set_start_method("fork", force=True)
    fork = multiprocessing.get_context("fork")
    with mock.patch.multiple(multiprocessing, get_context=lambda method=None: fork, set_start_method=mock.DEFAULT):
        server = ScriptedHttpServer.start(
            model_path=model, chunked_prefill_size=16, skip_server_warmup=True, **DEFAULTS, **extra
        )
    server.execute_script(chunked_prefill)
    return "passed"


NO_CANARY = {"kv_canary": "none", "kv_canary_real_data": "none", "kv_canary_sweep_interval": 0}


@pytest.mark.parametrize("extra", [NO_CANARY, pytest.param({}, marks=pytest.mark.full)], ids=["plain", "kv_canary"])
def test_a_scripted_chunked_prefill_holds_no_lock_on_the_root(extra):
    assert in_child(run_script, models.llama(), extra, env={"SGLANG_TEST_SCRIPTED_RUNTIME": "1"}) == "passed"
