"""Every test runs on the simulator, or on the NVIDIA rig if SGLANG_XPU_DEVICE=cuda."""

import os
import subprocess
import sys
import tempfile
import zlib

import hypothesis
import pytest

from sglang_xpu import simulator
from tests.harness import child, rig
from tests.harness.machine import Machine

_scratch = tempfile.TemporaryDirectory(prefix="sglang-xpu-tests-")
os.environ.update(rig.SETTINGS)
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share their controller's
    os.environ["XDG_CACHE_HOME"] = _scratch.name
if not rig.ON_GPU:
    simulator.install()
rig.SESSION_ENVIRONMENT.update(os.environ)

hypothesis.settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: long, so run only with --full")
    config.addinivalue_line("markers", "gpu: needs the NVIDIA rig")
    config.addinivalue_line("markers", "simulator: needs the simulator")


def pytest_report_header():
    return "sglang-xpu: on the NVIDIA rig" if rig.ON_GPU else simulator.NOTICE


def pytest_collection_modifyitems(config, items):
    unmet = {
        "full": not config.getoption("--full") and "needs --full",
        "gpu": not rig.ON_GPU and "needs the NVIDIA rig",
        "simulator": rig.ON_GPU and "needs the simulator",
    }
    for item in items:
        for mark, reason in unmet.items():
            if reason and item.get_closest_marker(mark):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish(session):
    if not session.config.option.collectonly and any("engine" in item.path.parts for item in session.items):
        child.fork_server()  # it imports SGLang while the first test builds its model


def pytest_unconfigure():
    _scratch.cleanup()


@pytest.fixture(scope="session")
def device():
    return rig.DEVICE


@pytest.fixture(autouse=True)
def _seeded(request):
    import torch

    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def command():
    """Runs `sglang-xpu` on this machine, with its real packages."""

    def run(*arguments, env=None):
        argv = [sys.executable, "-m", "sglang_xpu", *arguments]
        return subprocess.run(argv, env=os.environ if env is None else env, capture_output=True, text=True)

    return run
