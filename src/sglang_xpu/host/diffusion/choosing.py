"""Settles who serves an op at a model's sizes: the self-check, and then, for attention, the clock."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from sglang_xpu import ops, providers
from sglang_xpu.ops.models import MODELS, Model
from sglang_xpu.providers import race, selfcheck, tuned

H3 = next(model for model in MODELS if model.dit_hidden)


@functools.cache
def _baseline() -> Model:
    """H3's sizes, with what `tune` has found for them put in force."""
    tuned.apply(H3)
    return H3


@functools.cache
def _settle_attention(name: str, dtype: torch.dtype, heads: int, head_size: int) -> None:
    model = dataclasses.replace(_baseline(), dtype=dtype, dit_heads=heads, dit_head_size=head_size)
    selfcheck.ensure(model, [name])
    if race.prefer_fastest(name, model):
        selfcheck.ensure(model, [name])


def attention(name: str, q: torch.Tensor) -> Callable[..., Any]:
    """Settled at the first call, because only then are the type and this rank's share of the heads known."""
    _settle_attention(name, q.dtype, q.shape[-2], q.shape[-1])
    return providers.serve(name)


def settle_fusions(**sizes: Any) -> None:
    names = [name for name, op in ops.declared().items() if op.family == "dit"]
    selfcheck.ensure(dataclasses.replace(_baseline(), **sizes), names)
