import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import sglang_xpu
from sglang_xpu import device
from sglang_xpu.ops.core import tiles
from sglang_xpu.providers.selfcheck.saved import Saved
from sglang_xpu.providers.selfcheck.trial import Trial

OUTCOMES = {Trial("rope", "triton", "small"): None, Trial("rope", "triton", "large", ordinary=True): "it is wrong"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_outcomes_add_up_in_one_versioned_file(cache):
    for trial, failure in OUTCOMES.items():
        Saved().add({trial: failure})
    assert Saved().read() == OUTCOMES
    (file,) = (cache / "sglang-xpu").iterdir()
    assert json.loads(file.read_text())["format"] == 1


@pytest.mark.parametrize("module", [torch, triton, sglang_xpu])
def test_another_version_is_checked_again(module, monkeypatch):
    Saved().add(OUTCOMES)
    monkeypatch.setattr(module, "__version__", "99")
    assert Saved().read() == {}


def test_another_gpu_driver_or_tiling_is_checked_again():
    Saved().add(OUTCOMES)
    others = [device.assume(dataclasses.replace(device.current(), **{field: "other"})) for field in ("name", "driver")]
    for other in (*others, tiles.trying({"norm": {"ELEMENTS": 512}})):
        with other:
            assert Saved().read() == {}
    assert Saved().read() == OUTCOMES


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: b"",
        lambda whole: b"\xff\x00\xfe\x80",
        lambda whole: b"[]",
        lambda whole: whole.replace(b'"format": 1', b'"format": 2'),
        lambda whole: whole.replace(b'"it is wrong"', b"false"),
        lambda whole: whole.replace(b'"case"', b'"vase"'),
    ],
)
def test_a_damaged_file_costs_one_warning(damage, caplog):
    saved = Saved()
    saved.add(OUTCOMES)
    saved.path.write_bytes(damage(saved.path.read_bytes()))
    assert saved.read() == {}
    saved.add(OUTCOMES)
    assert saved.read() == OUTCOMES
    assert len(caplog.messages) == 1 and str(saved.path) in caplog.text


def test_a_home_that_cannot_be_written_costs_one_warning(cache, caplog):
    (cache / "sglang-xpu").touch()  # unlike permissions, this stops root too
    assert Saved().read() == {}
    Saved().add(OUTCOMES)
    assert len(caplog.messages) == 1 and "XDG_CACHE_HOME" in caplog.text


def test_ranks_that_save_at_once_never_see_half_a_file(caplog):
    outcomes = {Trial("rope", "triton", str(size)): None for size in range(200)}

    def rank(saved):
        return all(saved.add(outcomes) or saved.read() == outcomes for _ in range(20))

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(rank, [Saved(), Saved(), Saved()]))
    assert not caplog.messages
