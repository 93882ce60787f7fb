"""Routing and the sum over a token's experts, in Triton."""

import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2

ROUTE_TILES = Tiles(
    "moe.route", {"ELEMENTS": 512, "num_warps": 4}, space={"ELEMENTS": (256, 512, 1024), "num_warps": (2, 4, 8)}
)
SUM_TILES = Tiles(
    "moe.sum",
    {"COLUMNS": 512, "num_warps": 8},
    space={"COLUMNS": (256, 512, 1024), "num_warps": (2, 4, 8)},
    cuda={"COLUMNS": 1024, "num_warps": 4},
)


@kernel
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    routes: tl.tensor,
    tokens: tl.int32,
    scale: tl.float32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    BIASED: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """routes = the TOP_K experts by score + bias, best first; weights = scale * their scores, perhaps over their sum.

    A score is the softmax or sigmoid of logits [tokens, EXPERTS]. The lower expert wins a tie. A program owns ROWS
    tokens.
    """
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, choice = tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHOICES)[None, :]
    logit = tl.load(logits + token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS), 0.0).to(tl.float32)
    logit = tl.where(expert < EXPERTS, logit, float("-inf"))
    if SIGMOID:
        score = 1 / (1 + tl.exp(-logit))
    else:
        score = tl.exp(logit - tl.max(logit, 1)[:, None])
        score /= tl.sum(score, 1)[:, None]
    merit = logit  # orders as the scores do, and still tells them apart where they round to one value
    if BIASED:
        merit = score + tl.load(bias + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # A graph's padding rows can hold NaN, and must still name experts that exist. Only -inf means "not on offer".
    merit = tl.where(expert < EXPERTS, tl.where(merit > -3e38, merit, -3e38), float("-inf"))

    chosen, weight = tl.zeros((ROWS, CHOICES), tl.int32), tl.zeros((ROWS, CHOICES), tl.float32)
    for turn in range(TOP_K):
        best = tl.min(tl.where(merit == tl.max(merit, 1)[:, None], expert, COLUMNS), 1)[:, None]
        chosen = tl.where(choice == turn, best, chosen)
        weight = tl.where(choice == turn, tl.sum(tl.where(expert == best, score, 0.0), 1)[:, None], weight)
        merit = tl.where(expert == best, float("-inf"), merit)
    if RENORMALIZE:
        weight /= tl.sum(weight, 1)[:, None] + 1e-20
    inside = (token < tokens) & (choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, weight * scale, inside)
    tl.store(routes + token * TOP_K + choice, chosen, inside)


@planned
def _route_plan(experts: int, top_k: int, sigmoid: bool, biased: bool, renormalize: bool) -> Binding:
    if top_k > experts:
        raise ValueError(f"A token cannot go to {top_k} of {experts} experts.")
    tiles, columns = ROUTE_TILES.pick(), next_power_of_2(experts)
    tiles |= {"ROWS": max(tiles.pop("ELEMENTS") // columns, 1), "COLUMNS": columns, "CHOICES": next_power_of_2(top_k)}
    return choose_experts.bind(
        EXPERTS=experts, TOP_K=top_k, SIGMOID=sigmoid, BIASED=biased, RENORMALIZE=renormalize, **tiles
    )


def route(
    logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, scale: float
) -> None:
    """Fills `weights` and `routes`, which are contiguous and [tokens, top_k]."""
    tokens, experts = logits.shape
    launch = _route_plan(experts, routes.shape[1], sigmoid, bias is not None, renormalize)
    grid = (cdiv(tokens, launch.constants["ROWS"]),)
    launch(grid, logits.contiguous(), weights if bias is None else bias, weights, routes, tokens, scale)


@kernel
def sum_choices(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.float32,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[token] = scale * sum of x[token, choice], for x [tokens, TOP_K, width]. A program owns COLUMNS of a token."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        total += tl.load(x + (token * TOP_K + choice) * width + column, column < width, 0.0).to(tl.float32)
    tl.store(out + token * out_stride + column, (total * scale).to(out.dtype.element_ty), column < width)


@planned
def _sum_plan(top_k: int) -> Binding:
    return sum_choices.bind(TOP_K=top_k, **SUM_TILES.pick())


def scaled_sum(x: Tensor, out: Tensor, scale: float) -> None:
    (tokens, top_k, width), strides = x.shape, out.stride()
    if strides[1] != 1:
        raise ValueError(f"The rows of the sum must be contiguous, but its strides are {strides}.")
    launch = _sum_plan(top_k)
    launch((tokens, cdiv(width, launch.constants["COLUMNS"])), x.contiguous(), out, width, strides[0], scale)
