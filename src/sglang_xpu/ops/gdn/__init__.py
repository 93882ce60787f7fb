"""The gated delta net of Qwen3.5 and Qwen3-Next. `reference` has the maths, and `layout` the shapes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.device import Device
from sglang_xpu.ops.gdn import buffered, cases, chunked, plain, plain_chunked, recurrent, reference, step
from sglang_xpu.ops.gdn.layout import Ring
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import FLOATS, Case, Op, Work, case

SMALL: dict[str, Any] = {"heads": (2, 4), "sizes": (32, 32)}
ODD: dict[str, Any] = {"heads": (1, 3), "sizes": (24, 40)}
HALVED: dict[str, Any] = {"heads": (1, 1), "sizes": (16, 16), "kept": torch.bfloat16, "bias": torch.bfloat16}
PADDED = (0, -1, 3, 1)


def _at(build: Callable[..., Any], *variants: dict[str, Any]) -> Callable[[Model], list[Case]]:
    def shapes(model: Model) -> list[Case]:
        layer = {
            "heads": (model.gdn_key_heads, model.gdn_value_heads),
            "sizes": (model.gdn_key_size, model.gdn_value_size),
            "kept": model.gdn_state_dtype,
        } | ({"width": model.gdn_conv_width} if build is cases.step else {})
        return [case(build, model.dtype, **variant, **layer) for variant in variants if model.gdn_value_heads]

    return shapes


def _verify_shapes(model: Model) -> list[Case]:
    """A tree's branch resumes from a stored state, so its results are no finer than the pool's type."""
    coarser = max(model.dtype, model.gdn_state_dtype, key=lambda dtype: torch.finfo(dtype).eps)
    tree = _at(cases.verify, {"slots": (0,), "tree": True, "given": model.dtype})(replace(model, dtype=coarser))
    return _at(cases.verify, {"slots": (0,), "tree": False})(model) + tree


def _work(pool: Tensor, slots: Tensor, ring: Ring | None = None, scratch: Tensor | None = None, **inputs: Any) -> Work:
    passes = 2 if scratch is None else 1 + scratch.shape[1]
    states = len(slots) * pool[0].nbytes
    moved = passes * states if ring is None else states + states // ring.decays.shape[2]
    streamed = [inputs[name] for name in ("qkvz", "q", "k", "v", "v") if name in inputs]  # v stands for the output too
    return Work(moved + sum(x.nbytes for x in streamed), 6 * len(streamed[0]) * pool[0].numel())


def _needs_matrix_units(device: Device) -> str | None:
    return None if device.matrix_units else "Triton gets no matrix units on this GPU"


OPS = (
    Op(
        "gdn.decode",
        reference.decode,
        plain.decode,
        recurrent.decode,
        edges=[
            *(case(cases.decode, dtype, slots=(0, -1, 3), **SMALL) for dtype in FLOATS),
            case(cases.decode, torch.float32, slots=(1,), **ODD),
            case(cases.decode, torch.float16, slots=(-1, 2), **HALVED),
        ],
        shapes=_at(cases.decode, {"slots": (0,)}),
        work=_work,
        timed=_at(cases.decode, {"slots": 8}, {"slots": 64}),
    ),
    Op(
        "gdn.buffered",
        reference.buffered,
        plain.buffered,
        buffered.buffered,
        edges=[
            case(cases.buffered, torch.bfloat16, slots=PADDED, ring=16, **SMALL),
            case(cases.buffered, torch.float32, slots=(2, 0, 1, 3), ring=3, **ODD),
            case(cases.buffered, torch.float16, slots=(0, 1), ring=1, **HALVED),
        ],
        shapes=_at(cases.buffered, {"slots": (0, 1), "ring": 16}),
        work=_work,
        timed=_at(cases.buffered, {"slots": 64, "ring": 16}),
    ),
    Op(
        "gdn.step",
        reference.step,
        plain.step,
        step.step,
        edges=[
            *(case(cases.step, dtype, slots=(0, -1, 3), **SMALL) for dtype in FLOATS),
            case(cases.step, torch.float32, slots=(1,), width=3, **ODD),
            case(cases.step, torch.float32, slots=(4, 0, -1, 3, 1), width=3, **ODD),
            case(cases.step, torch.bfloat16, slots=5, **SMALL),
            case(cases.step, torch.float16, slots=(-1, 2), **HALVED),
            case(cases.step, torch.bfloat16, slots=PADDED, ring=16, **SMALL),
            case(cases.step, torch.float32, slots=(2, 0, 1, 3), ring=3, **ODD),
        ],
        shapes=_at(cases.step, {"slots": (0,)}, {"slots": step.SMALL_TOKENS + 1}, {"slots": (0, 1), "ring": 16}),
        work=_work,
        timed=_at(cases.step, {"slots": 1}, {"slots": 8}, {"slots": 64}, {"slots": 64, "ring": 16}),
    ),
    Op(
        "gdn.verify",
        reference.verify,
        plain.verify,
        recurrent.verify,
        edges=[
            case(cases.verify, torch.float32, slots=(0, -1, 3), tree=True, heads=(1, 2), sizes=(24, 12)),
            case(cases.verify, torch.bfloat16, slots=(1,), tree=False, **SMALL),
            case(cases.verify, torch.float16, slots=(-1, 0), tree=False, **HALVED),
        ],
        shapes=_verify_shapes,
        work=_work,
        timed=_at(cases.verify, {"slots": 8, "tree": False}),
    ),
    Op(
        "gdn.prefill",
        reference.prefill,
        plain_chunked.prefill,
        chunked.prefill,
        edges=[
            case(
                cases.prefill,
                torch.float32,
                lengths=(1, 5, 63, 64, 65, 69, 133),
                marked=True,
                **HALVED | {"kept": None},
            ),
            case(cases.prefill, torch.float32, lengths=(0, 20), **ODD),
            case(cases.prefill, torch.bfloat16, lengths=(70, 3), marked=True, **SMALL),
            case(cases.prefill, torch.float16, lengths=(130,), **HALVED),
        ],
        shapes=_at(cases.prefill, {"lengths": (3,)}, {"lengths": (66,), "marked": True}),
        work=_work,
        declines=_needs_matrix_units,
        timed=_at(cases.prefill, {"lengths": (512,)}, {"lengths": (4096,)}),
    ),
)
