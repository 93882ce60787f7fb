import os
import subprocess
import sys

import pytest

from sglang_xpu import simulator
from tests.harness import plain_environment

pytestmark = pytest.mark.simulator

PROGRAM = """
import multiprocessing, sys

def look():
    import torch
    print(torch.ones(1, device="xpu:1").device, torch.xpu.get_device_name(), flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], "torch" in sys.modules, flush=True)
    child = multiprocessing.get_context("spawn").Process(target=look)
    child.start()
    child.join()
    sys.exit(7)
"""


def simulate(*command, env=None):
    argv = [sys.executable, "-m", "sglang_xpu", "simulate", *map(str, command)]
    return subprocess.run(argv, env=env or plain_environment(), capture_output=True, text=True)


def test_a_command_keeps_its_arguments_and_status_and_its_children_are_simulated(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = simulate("--card", "A770", sys.executable, tmp_path / "program.py", "--card", "--", "two words")
    assert done.stdout.splitlines() == ["['--card', '--', 'two words'] False", f"xpu:1 {simulator.A770.name}"]
    assert done.returncode == 7
    assert done.stderr.count("SIMULATING") == 1


def test_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    env = plain_environment()
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), env["PYTHONPATH"]])
    assert simulate("--", sys.executable, "-c", "print(customized)", env=env).stdout == "True\n"


def test_a_missing_program_is_named():
    done = simulate("no-such-program")
    assert done.returncode == 127 and "cannot run 'no-such-program'" in done.stderr


@pytest.mark.parametrize(
    ("command", "message"), [((), "COMMAND"), (("",), "COMMAND: it is empty"), (("--card", "b50", "true"), "max1100")]
)
def test_a_usage_error_names_its_cause(command, message):
    done = simulate(*command)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
