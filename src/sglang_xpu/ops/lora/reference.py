"""LoRA in float64, one request at a time. `kernels.pool` has the shapes."""

import itertools
from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import silu

from sglang_xpu.ops.lora.layout import Routing, adapted


def linear(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, edges: tuple[int, ...], routing: Routing
) -> Tensor:
    out = base()
    for rows, (_, slot, rank, scale) in adapted(routing):
        for part, (start, end) in enumerate(itertools.pairwise(edges)):
            low = x[rows].double() @ a[slot, part * rank : (part + 1) * rank].double().T
            out[rows, start:end] = out[rows, start:end].double() + scale * low @ b[slot, start:end, :rank].double().T
    return out


def swiglu(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, edges: tuple[int, ...], routing: Routing
) -> Tensor:
    gate, up = linear(lambda: base().double(), x, a, b, edges, routing).chunk(2, 1)
    return (silu(gate) * up).to(x.dtype)


def embedding(out: Tensor, ids: Tensor, a: Tensor, b: Tensor, routing: Routing) -> None:
    for rows, (_, slot, rank, scale) in adapted(routing):
        for row in range(rows.start, rows.stop):
            if 0 <= ids[row] < a.shape[2]:
                out[row] = out[row].double() + scale * b[slot, :, :rank].double() @ a[slot, :rank, ids[row]].double()
