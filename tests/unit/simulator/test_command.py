import os
import subprocess
import sys

import pytest

from tests.harness import plain_environment

pytestmark = pytest.mark.simulator

PROGRAM = """
import multiprocessing, sys

def look():
    import torch
    print(torch.ones(1, device="xpu:1").device, flush=True)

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
    done = simulate(sys.executable, tmp_path / "program.py", "--help", "--", "two words")
    assert done.stdout.splitlines() == ["['--help', '--', 'two words'] False", "xpu:1"]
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


def test_no_command_is_a_usage_error():
    done = simulate()
    assert done.returncode != 0 and "COMMAND" in done.stderr and "Traceback" not in done.stderr
