import pytest

from tests.harness import rig
from tools.intel import toolchain


@pytest.fixture(autouse=True)
def _lasting_toolchain(monkeypatch):
    """The session's cache folder is thrown away, and the toolchain is 600 MB."""
    monkeypatch.setattr(toolchain, "HOME", rig._CACHE.joinpath(*toolchain.HOME.parts[-2:]))
