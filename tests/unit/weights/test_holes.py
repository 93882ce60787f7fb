"""The zeros of an unfinished download are found, and those of a sound model are not."""

import pytest
import torch
from safetensors.torch import save_file

from sglang_xpu.weights.checkpoint import holes


def weights():
    return {name: torch.randn(256, 512).bfloat16() for name in ("a.down", "b.gate", "c.up", "d.head")}


@pytest.mark.parametrize(
    ("start", "stop"), [(500_000, None), (1_000_000, None), (131_072, 196_608), (300_000, 320_000)]
)
def test_a_hole_is_found(start, stop, tmp_path):
    save_file(weights(), path := tmp_path / "model.safetensors")
    content = bytearray(path.read_bytes())
    content[start:stop] = bytes(len(content[start:stop]))
    path.write_bytes(content)
    hole = holes.find(path)
    assert hole.start == pytest.approx(start, abs=2) and hole.stop == pytest.approx(stop or len(content), abs=2)


def _pad(stored):
    stored["d.head"][200:], stored["d.head"][:, 400:] = 0, 0


def _prune(stored):
    stored["b.gate"] *= torch.rand(256, 512) > 0.5
    stored["b.gate"][100:150] = 0


SOUND = {
    "padded rows": lambda stored: stored["d.head"][100:].zero_(),
    "padded rows and columns": _pad,
    "a projection of zeros": lambda stored: stored["a.down"].zero_(),
    "a projection of zeros at the end": lambda stored: stored["d.head"].zero_(),
    "pruned": _prune,
    "a bias of zeros": lambda stored: stored.update({"e.bias": torch.zeros(50_000).bfloat16()}),
    "a causal mask": lambda stored: stored.update({"attn.bias": torch.ones(1, 1, 2048, 2048).tril()}),
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_model_s_own_zeros_are_no_hole(kind, tmp_path):
    SOUND[kind](stored := weights())
    save_file(stored, path := tmp_path / "model.safetensors")
    assert holes.find(path) is None
