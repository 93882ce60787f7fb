"""Settles who serves an op for a model's layers: the self-check, and then, for attention, the clock."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sglang_xpu import ops, providers
from sglang_xpu.ops.attention.spec import Attention
from sglang_xpu.ops.dit.spec import DitBlock
from sglang_xpu.providers import race, selfcheck, tuned


@functools.cache
def _apply_tuning() -> None:
    tuned.apply(())  # `tune` keeps no file for a diffusion model, so this takes the one for any model


@functools.cache
def _settle_attention(name: str, spec: Attention) -> None:
    _apply_tuning()
    selfcheck.ensure((spec,), [name])
    if race.prefer_fastest(name, (spec,)):
        selfcheck.ensure((spec,), [name])


def attention(name: str, q: torch.Tensor) -> Callable[..., Any]:
    """Settled at the first call, because only then are the type and this rank's share of the heads known."""
    _settle_attention(name, Attention(q.dtype, q.shape[-2], q.shape[-1]))
    return providers.serve(name)


def settle_fusions(spec: DitBlock) -> None:
    _apply_tuning()
    selfcheck.ensure((spec,), ops.declared())
