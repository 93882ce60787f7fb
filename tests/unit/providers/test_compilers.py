"""The processes that compile ahead of the self-check."""

import contextlib
import os
import time

import psutil
import pytest

from sglang_xpu import device, host, ops
from sglang_xpu.ops.core import launch
from sglang_xpu.providers import warm_up
from sglang_xpu.providers.selfcheck import compilers
from tests.harness import in_child

SPECS = ops.examples()["Llama-3.1-8B"]
GIB = 1 << 30


def _loads_of_two_compilers(claims):
    """The second compiler starts and ends while the first is at its first kernel."""
    loaded, current = [], ["first"]

    def load(each):
        loaded.append((current[0], id(each.binding)))
        if len(loaded) == 1:
            current[0] = "second"
            compilers.compile_unclaimed(SPECS, warm_up.triton_ops(SPECS), claims, 0, {})
            current[0] = "first"

    launch.Launch.load = load
    compilers.compile_unclaimed(SPECS, warm_up.triton_ops(SPECS), claims, 0, {})
    return loaded, [id(each.binding) for each in warm_up.launches(SPECS, warm_up.triton_ops(SPECS))]


def test_each_kernel_is_compiled_by_exactly_one_compiler(tmp_path):
    loaded, needed = in_child(_loads_of_two_compilers, tmp_path)
    assert sorted(binding for _, binding in loaded) == sorted(needed)
    assert {binding for who, binding in loaded if who == "first"} == {needed[0]}
    assert needed[0] not in {binding for who, binding in loaded if who == "second"}


def _run_one_compiler(scratch):
    compilers.count, compilers.tempfile.tempdir = lambda: 1, str(scratch)
    wanted = len({each.binding for each in warm_up.launches(SPECS, warm_up.triton_ops(SPECS))})
    deadline = time.monotonic() + 120
    with contextlib.ExitStack() as stack:
        compilers.start(SPECS, stack)
        while len(list(scratch.glob("*/*"))) < wanted and time.monotonic() < deadline:
            time.sleep(0.2)
        claimed = len(list(scratch.glob("*/*")))
    return claimed, wanted, len(psutil.Process().children())


@pytest.mark.full
def test_a_compiler_process_reaches_every_kernel_and_leaves_nothing(tmp_path):
    claimed, wanted, children = in_child(_run_one_compiler, tmp_path)
    assert (claimed, children) == (wanted, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("cores", "gib", "wanted"), [(1, 64, 0), (4, 64, 3), (32, 64, 6), (32, 7, 2), (32, 2, 0)])
def test_the_compilers_fit_the_cores_and_the_memory(monkeypatch, cores, gib, wanted):
    monkeypatch.setattr(device, "interpreted", lambda: False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cores))
    monkeypatch.setattr(host, "available_memory", lambda: gib * GIB)
    assert compilers.count() == wanted


def test_a_container_s_limit_bounds_the_available_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 5000\nshmem 1000\n")
    (tmp_path / "memory.max").write_text("10000\n")
    assert host.available_memory() == 6000
    (tmp_path / "memory.max").write_text("max\n")
    assert host.available_memory() > 10000
