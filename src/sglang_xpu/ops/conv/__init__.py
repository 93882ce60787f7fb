"""The short causal convolution in front of a gated delta net, with each sequence's last tokens kept in a pool."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.conv import cases, drafts, kernels, plain, reference
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import FLOATS, Case, Op, Work, case


def _at(build: Callable[..., Any], *variants: dict[str, Any]) -> Callable[[Model], list[Case]]:
    def shapes(model: Model) -> list[Case]:
        channels = 2 * model.gdn_key_heads * model.gdn_key_size + model.gdn_value_heads * model.gdn_value_size
        sizes = {"channels": channels, "width": model.gdn_conv_width}
        return [case(build, model.dtype, **variant, **sizes) for variant in variants if channels]

    return shapes


def _work(x: Tensor, pool: Tensor, slots: Tensor, weight: Tensor, **_: Any) -> Work:
    return Work(2 * x.nbytes + 2 * len(slots) * pool[0].nbytes + weight.nbytes)


OPS = (
    Op(
        "conv.decode",
        reference.decode,
        plain.decode,
        kernels.decode,
        edges=[
            *(case(cases.decode, dtype, slots=(0, -1, 3), channels=300) for dtype in FLOATS),
            case(cases.decode, torch.float16, slots=(-1, -1), channels=8, kept=torch.bfloat16),
            case(cases.decode, torch.float16, slots=(2, 1), channels=8, width=3, odd=True, kept=torch.bfloat16),
        ],
        shapes=_at(cases.decode, {"slots": (1, -1)}),
        work=_work,
        timed=_at(cases.decode, {"slots": 8}, {"slots": 128}),
    ),
    Op(
        "conv.prefill",
        reference.prefill,
        plain.prefill,
        kernels.prefill,
        edges=[
            case(cases.prefill, torch.float32, lengths=(1, 2, 1, 5, 0, 16, 33), channels=24),
            case(cases.prefill, torch.bfloat16, lengths=(9, 3), channels=300),
            case(cases.prefill, torch.float16, lengths=(1, 17), channels=8, width=3, odd=True, kept=torch.bfloat16),
        ],
        shapes=_at(cases.prefill, {"lengths": (2, 19)}),
        work=_work,
        timed=_at(cases.prefill, {"lengths": (4096,)}),
    ),
    Op(
        "conv.verify",
        reference.verify,
        plain.verify,
        drafts.verify,
        edges=[
            case(cases.verify, torch.float32, slots=(0, -1, 3), tree=True, channels=24),
            case(cases.verify, torch.bfloat16, slots=(1,), tree=False, channels=300),
            case(
                cases.verify, torch.float16, slots=(1,), tree=True, channels=8, width=3, odd=True, kept=torch.bfloat16
            ),
        ],
        shapes=_at(cases.verify, {"slots": (1,), "tree": False}, {"slots": (1,), "tree": True}),
        work=_work,
    ),
)
