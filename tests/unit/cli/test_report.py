import getpass
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from sglang_xpu import ops
from sglang_xpu.cli.report import privacy

NAME = "sglang-xpu-report.json"
TOKEN = "hf_" + "aB3" * 12

# A torch that starts a helper, says so, and never returns.
HANGS = """
import subprocess, sys, time
helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
open("helpers", "a").write(f"{helper.pid} ")
print("waiting for the driver", file=sys.stderr)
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
    with_torch(machine, "import os; print('a driver speaks'); os.kill(os.getpid(), 11)")
    machine.write("cache/sglang-xpu/tuning/B580.any.json", '{"format": 1, "tiles": {"rope": {"ELEMENTS": 256}}}')
    machine.write("cache/sglang-xpu/tuning/B580.cut.json", '{"format"')
    result = machine.run("report", XDG_CACHE_HOME=str(machine.root / "cache"), ZE_AFFINITY_MASK="1")
    report = written(machine)
    assert result.returncode == 0 and f"Wrote {NAME}" in result.stdout and "Part 2 of 3: verify" in result.stderr
    assert (report["format"], report["simulated"], report["variables"]) == (1, False, {"ZE_AFFINITY_MASK": "1"})
    assert report["doctor"]["outcome"] == "failed" and report["doctor"]["result"]["versions"]["torch"] == "2.14.1+xpu"
    for part in report["verify"], report["bench"]:
        assert (part["outcome"], part["why"], part["log"][0]) == ("crashed", "Segmentation fault", "a driver speaks")
        assert any("torch/__init__.py" in line for line in part["log"])
    whole, cut = report["tuning"]
    assert whole["content"]["tiles"] == {"rope": {"ELEMENTS": 256}} and "Expecting" in cut["error"]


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
        assert "waiting for the driver\n" in process.stderr
        assert written(machine)["doctor"]["outcome"] == "failed"
        process.send_signal(ending)
        assert process.wait() == 130
    report = written(machine)
    assert (report["verify"]["outcome"], report["verify"]["log"]) == ("interrupted", ["waiting for the driver"])
    assert report["bench"]["outcome"] == "not run"
    assert_no_helper_is_left(machine)


def test_nothing_private_reaches_the_file(machine):
    with_torch(machine, f"import os; raise RuntimeError(f'{{dict(os.environ)}} {TOKEN} /tmp/torchinductor_quentin')")
    private = {"HOME": str(machine.root), "USER": "quentin", "SGLANG_XPU_API_KEY": "open sesame"}
    machine.run("report", **private)
    text = (machine.root / NAME).read_text()
    assert "~/site packages/torch" in text and "/tmp/torchinductor_<user>" in text
    assert [word for word in (*private.values(), TOKEN, f"pytest-of-{getpass.getuser()}") if word in text] == []


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("'/srv/ann/.cache' and /srv/ann", "'~/.cache' and ~"),
        ("/mnt/c/Users/Ann.Lee/models /home/bob/x", "/mnt/c~/models ~/x"),
        ("ann@anns-pc, a scanner", "<user>@<host>, a scanner"),
        ("https://bob:p@ss@example.com/simple", "https://<secret>@example.com/simple"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer <secret>'}"),
        ("key=correct(horse, max 4096", "key=<secret>, max 4096"),
        ("hf_quantizer_for_compressed_tensors", "hf_quantizer_for_compressed_tensors"),
    ],
)
def test_what_is_taken_out(monkeypatch, text, safe):
    variables = {"HOME": "/srv/ann/", "LOGNAME": "ann", "MY_PASSWORD": '"correct(horse"\r', "MAX_TOKENS": "4096"}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(socket, "gethostname", lambda: "anns-pc")
    assert privacy.scrubbed({"ann": [text, 1.5, None]}) == {"ann": [safe, 1.5, None]}


def test_a_home_at_the_root_hides_no_slash(monkeypatch):
    monkeypatch.setenv("HOME", "/")
    assert privacy.scrubbed({"path": "/usr/lib / 2"}) == {"path": "/usr/lib / 2"}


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
