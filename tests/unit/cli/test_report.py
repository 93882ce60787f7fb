import dataclasses
import json
import re
import signal
import socket
import subprocess
from pathlib import Path

import hypothesis
import psutil
import pytest
from hypothesis import strategies as st

from sglang_xpu import device, ops
from sglang_xpu.bench import kernels
from sglang_xpu.bench.limits import Limits
from sglang_xpu.cli.report import allowed, wording
from sglang_xpu.cli.report.parts import Part

NAME = "sglang-xpu-report.json"
TOKEN = "hf_" + "aB3" * 12

# A torch that starts a helper, says so, and never returns.
HANGS = """
import subprocess, sys, time
helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
open("helpers", "a").write(f"{helper.pid} ")
print("no answer in 1 s", file=sys.stderr)
time.sleep(600)
"""


def with_torch(machine, source):
    machine.add_torch(xpu=True)
    machine.write(machine.site / "torch/__init__.py", source)


def written(machine):
    return json.loads((machine.root / NAME).read_text())


def assert_no_helper_is_left(machine):
    pids = [int(pid) for pid in (machine.root / "helpers").read_text().split()]
    assert pids
    for process in psutil.process_iter(["status"]):
        assert process.pid not in pids or process.info["status"] == psutil.STATUS_ZOMBIE


def test_parts_that_crash_are_recorded_beside_the_tuning(machine):
    with_torch(machine, "import os; print('UR error'); os.kill(os.getpid(), 11)")
    machine.write("cache/sglang-xpu/tuning/B580.any.json", '{"format": 1, "tiles": {"rope": {"ELEMENTS": 256}}}')
    machine.write("cache/sglang-xpu/tuning/B580.cut.json", '{"format"')
    result = machine.run("report", XDG_CACHE_HOME=str(machine.root / "cache"), ZE_AFFINITY_MASK="1")
    report = written(machine)
    assert result.returncode == 0 and f"Wrote {NAME}" in result.stdout and "Part 2 of 3: verify" in result.stderr
    assert (report["format"], report["simulated"], report["variables"]) == (1, False, {"ZE_AFFINITY_MASK": "1"})
    assert report["doctor"]["outcome"] == "failed" and report["doctor"]["result"]["versions"]["torch"] == "2.14.1+xpu"
    for part in report["verify"], report["bench"]:
        assert (part["outcome"], part["why"], part["log"][0]) == ("crashed", "Segmentation fault", "UR error")
        assert any("torch/__init__.py" in line for line in part["log"])
    whole, cut = report["tuning"]
    assert whole["content"]["tiles"] == {"rope": {"ELEMENTS": 256}} and cut.keys() == {"file", "error"}


def test_a_part_that_hangs_is_stopped_with_its_helpers(machine):
    with_torch(machine, HANGS)
    assert machine.run("report", "--minutes", "0.05").returncode == 0
    assert [written(machine)[name]["outcome"] for name in ("doctor", "verify", "bench")] == ["timed out"] * 3
    assert_no_helper_is_left(machine)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_progress_shows_while_a_part_runs_and_stopping_keeps_the_file(machine, ending):
    with_torch(machine, f"import sys\nif 'verify' not in sys.argv: raise ImportError\n{HANGS}")
    options = {"cwd": machine.root, "env": machine.variables, "stderr": subprocess.PIPE, "text": True}
    hears_it = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background job ignores it)
    with subprocess.Popen(machine.command("report", "--minutes", "1"), preexec_fn=hears_it, **options) as process:
        assert "no answer in 1 s\n" in process.stderr
        assert written(machine)["doctor"]["outcome"] == "failed"
        process.send_signal(ending)
        assert process.wait() == 130
    report = written(machine)
    assert (report["verify"]["outcome"], report["verify"]["log"]) == ("interrupted", ["no answer in 1 s"])
    assert report["bench"]["outcome"] == "not run"
    assert_no_helper_is_left(machine)


def test_nothing_private_reaches_the_file(machine):
    """The broken torch prints its environment and the host's name, and raises them too."""
    leak = "import os, socket; said = f'{dict(os.environ)} {socket.gethostname().upper()}'; print(said)\n"
    with_torch(machine, leak + "raise RuntimeError(said)")
    machine.write("cache/sglang-xpu/tuning/for Quentin.json", '{"format": 1, "note": "Quentin", "tried": ["Quentin"]}')
    private = {
        "TRITON_REDIS_PASSWORD": "hunter2",
        "TRITON_REMOTE_CACHE": "redis://bob:swordfish/trout@cache.example",
        "TRITON_CACHE_DIR": "/mnt/c/Users/Ann Zimmer/cache",
        "ONEAPI_ROOT": "/mnt/c/Users/Ann Zimmer/oneapi",
        "SGLANG_PLATFORM": "493817",
        "ZE_AFFINITY_MASK": "493817",
        "HF_TOKEN": TOKEN,
        "USER": "quentin",
    }
    machine.run("report", HOME=str(machine.root), XDG_CACHE_HOME=str(machine.root / "cache"), **private)
    text = (machine.root / NAME).read_text().lower()
    words = "hunter2", "swordfish", "trout", "zimmer", "493817", "quentin", TOKEN, machine.root.name, "pytest-of"
    assert [word for word in words if word.lower() in text] == []
    assert not re.search(rf"\b{re.escape(socket.gethostname().upper())}\b", (machine.root / NAME).read_text())
    report = written(machine)
    assert report["variables"] == {"ZE_AFFINITY_MASK": "...", "ONEAPI_ROOT": "..."}
    assert 'File "torch/__init__.py", line 2, in <module>' in report["verify"]["log"]
    assert "RuntimeError" in report["verify"]["why"]


@pytest.mark.parametrize(
    "useful",
    [
        "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)",
        "it is wrong: the error is 31.4 times the tolerance",
        "it hung: no answer in 180 s",
        "it crashed (Segmentation fault)",
        "Fatal Python error: Segmentation fault",
        "[9/412] experts triton tokens=1 3 of 8 64x32 columns=None before=96:given+rank16 bfloat16 ok",
        "[17/412] qk_norm_rope triton tokens=3 heads=(3,1) size=96 rotary=24 neox=False float16 FAILED",
    ],
)
def test_what_says_where_a_fault_is_stays(useful):
    assert wording.text(useful) == useful


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("PermissionError: [Errno 13] Permission denied: '/srv/ann'", "PermissionError ... Permission denied ..."),
        ("SGLANG_XPU_STRICT='493817' is neither on nor off", "SGLANG_XPU_STRICT ... is neither on nor off"),
        ('  File "/home/ann/thesis/run.py", line 3, in main', "File ..."),
        (f'  File "{ops.__file__}", line 3, in anns_patch', 'File "sglang_xpu/ops/__init__.py", line 3, in ...'),
        ("[1/2] rope triton tokens=3 float16 open the door", "[1/2] rope triton tokens=3 float16 ..."),
        ("the password is root, or max", "..."),
        ("?!$%&*+#@~^", ""),
    ],
)
def test_the_rest_does_not(text, kept):
    assert wording.text(text) == kept


def planted(value, secret):
    """The same JSON with the secret beside every string, and under a new key in every object."""
    if isinstance(value, dict):
        return {key: planted(inner, secret) for key, inner in value.items()} | {secret: secret}
    if isinstance(value, list):
        return [*(planted(inner, secret) for inner in value), secret]
    return f"{value} {secret}" if isinstance(value, str) else secret


GPU = device.FAMILIES["bmg"].as_json() | {"name": "Intel(R) Arc(TM) Pro B50 Graphics", "driver": "1.15.39122+14"}
ROW = kernels.Row("rope", "bfloat16 tokens=8", 1.5, eager={kernels.OURS: 2.0}, failed={"torch": "it hung: no answer"})
ROW.modelled.update(floor=1.6, likely=1.8)
BENCH = {"format": 1, "device": GPU, "model": "Llama-3.1-8B", "ops": [dataclasses.asdict(ROW)]}
BENCH |= dataclasses.asdict(Limits(4e11, 1e14))
VERSIONS = {"torch": "2.14.1+xpu", "triton": "3.8.0+git1e2d42a0 (triton-xpu) and 3.8.1 (triton)", "sglang": None}
REPORT = {
    "versions": VERSIONS | {"system": "Linux-6.8.0-45-x86_64-with-glibc2.39"},
    "variables": {"ONEAPI_DEVICE_SELECTOR": "level_zero:0,1", "SGLANG_XPU_PROVIDER": "lora=torch"},
    "tuning": [{"file": "Intel-R-Arc-TM-B580-Graphics.any.json", "content": {"tiles": {"rope": {"num_warps": 8}}}}],
    "bench": vars(Part(["bench", "--json"], "passed", result=BENCH, log=["Out of time."])),
}


def test_an_ordinary_report_is_whole():
    assert allowed.REPORT(REPORT) == REPORT


@hypothesis.given(st.text(st.characters(codec="utf-8"), max_size=8), st.text("qxzjQXZJ", min_size=6, max_size=12))
def test_no_field_lets_a_secret_through(around, secret):
    assert secret not in json.dumps(allowed.REPORT(planted(REPORT, f"{around}{secret}{around}")), ensure_ascii=False)
    assert secret not in json.dumps(allowed.REPORT({"versions": {"torch": f"2.14.1+{secret}", "system": secret}}))


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [("--output", "gone/report.json", "No such file"), ("--output", ".", "directory"), ("--minutes", "nan", "above 0")],
)
def test_a_bad_flag_stops_it_before_any_part(machine, flag, value, cause):
    result = machine.run("report", flag, value)
    assert result.returncode and cause in result.stderr and "Part 1" not in result.stderr


@pytest.mark.full
@pytest.mark.simulator
def test_on_the_simulator_bench_refuses(command, tmp_path):
    result = command("report", "--output", tmp_path / NAME)
    text = (tmp_path / NAME).read_text()
    report = json.loads(text)
    assert result.returncode == 0 and report["simulated"] and str(Path.home()) not in text
    assert [report[name]["outcome"] for name in ("doctor", "verify", "bench")] == ["passed", "passed", "refused"]
    assert "times would say nothing" in report["bench"]["why"] and "bench: refused" in result.stdout
    assert {case["op"] for case in report["verify"]["result"]["cases"]} >= ops.declared().keys()
    assert not [case for case in report["verify"]["result"]["cases"] if wording.GAP in json.dumps(case)]
