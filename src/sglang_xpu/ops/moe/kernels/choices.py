"""Routing and the sum over a token's experts, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2
from sglang_xpu.ops.moe.layout import Rule, ungrouped

ROUTE_TILES, SELECT_TILES = (
    Tiles(name, {"ELEMENTS": 512, "num_warps": 4}, space={"ELEMENTS": (256, 512, 1024), "num_warps": (2, 4, 8)})
    for name in ("moe.route", "moe.select")
)
SUM_TILES = Tiles(
    "moe.sum",
    {"COLUMNS": 512, "num_warps": 8},
    space={"COLUMNS": (256, 512, 1024), "num_warps": (2, 4, 8)},
    cuda={"COLUMNS": 1024, "num_warps": 4},
)


@triton.jit
def _score(logit: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax":
        score = tl.exp(logit - tl.max(logit, 1)[:, None])
        score /= tl.sum(score, 1)[:, None]
    elif SCORE == "sigmoid":
        score = 1 / (1 + tl.exp(-logit))
    else:
        small = tl.exp(-tl.abs(logit))  # where 1 + small would round it away, log(1 + small) comes from its series
        series = small * (1 - small * (0.5 - small * (1 / 3 - small / 4)))
        score = tl.sqrt(tl.maximum(logit, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small)))
    return score


@triton.jit
def _within_best_groups(merit: tl.tensor, KEPT: tl.constexpr, BY_TWO: tl.constexpr) -> tl.tensor:
    """merit [rows, groups, width], with -inf outside each row's KEPT best groups. The lower group wins a tie."""
    group, member = tl.arange(0, merit.shape[1]), tl.arange(0, merit.shape[2])[None, None, :]
    worth = tl.max(merit, 2)
    if BY_TWO:
        first = tl.min(tl.where(merit == worth[:, :, None], member, merit.shape[2]), 2)
        worth += tl.max(tl.where(member == first[:, :, None], float("-inf"), merit), 2)
    own, other = worth[:, :, None], worth[:, None, :]
    ahead = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    return tl.where(tl.sum(ahead.to(tl.int32), 2)[:, :, None] < KEPT, merit, float("-inf"))


@kernel
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    routes: tl.tensor,
    tokens: tl.int32,
    scale: tl.float32,
    shared_weight: tl.float32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SCORE: tl.constexpr,
    BIASED: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """routes = the TOP_K experts by score + bias, best first; weights = scale * their scores, perhaps over their sum.

    logits is [tokens, EXPERTS], and `Rule` describes the groups and the SHARED routes that follow. The lower expert
    wins a tie. A program owns ROWS tokens, and gives each group WIDTH of its columns.
    """
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, choice = tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHOICES)[None, :]
    expert = column
    if WIDTH * GROUPS != EXPERTS and GROUPS > 1:
        member = column % WIDTH
        expert = tl.where(member < EXPERTS // GROUPS, column // WIDTH * (EXPERTS // GROUPS) + member, COLUMNS)
    logit = tl.load(logits + token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS), 0.0).to(tl.float32)
    logit = tl.where(expert < EXPERTS, logit, float("-inf"))
    score = _score(logit, SCORE)
    merit = logit  # orders as the scores do, and still tells them apart where they round to one value
    if BIASED:
        merit = score + tl.load(bias + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # A graph's padding rows can hold NaN, and must still name experts that exist. Only -inf means "not on offer".
    merit = tl.where(expert < EXPERTS, tl.where(merit > -3e38, merit, -3e38), float("-inf"))
    if KEPT < GROUPS:
        merit = _within_best_groups(tl.reshape(merit, (ROWS, COLUMNS // WIDTH, WIDTH)), KEPT, BIASED)
        merit = tl.reshape(merit, (ROWS, COLUMNS))

    chosen, weight = tl.zeros((ROWS, CHOICES), tl.int32), tl.zeros((ROWS, CHOICES), tl.float32)
    for turn in range(TOP_K):
        best = tl.min(tl.where(merit == tl.max(merit, 1)[:, None], expert, COLUMNS), 1)[:, None]
        chosen = tl.where(choice == turn, best, chosen)
        weight = tl.where(choice == turn, tl.sum(tl.where(expert == best, score, 0.0), 1)[:, None], weight)
        merit = tl.where(expert == best, float("-inf"), merit)
    if RENORMALIZE:
        weight /= tl.sum(weight, 1)[:, None] + 1e-20
    place, inside = token * (TOP_K + SHARED) + choice, (token < tokens) & (choice < TOP_K + SHARED)
    tl.store(weights + place, tl.where(choice < TOP_K, weight * scale, shared_weight), inside)
    tl.store(routes + place, tl.where(choice < TOP_K, chosen, EXPERTS - TOP_K + choice), inside)


@planned
def _plan(table: Tiles, experts: int, choices: int, rule: Rule, biased: bool) -> Binding:
    rule.check(experts, choices - rule.shared)
    tiles, width = table.pick(), next_power_of_2(experts // rule.groups)
    columns = width * next_power_of_2(rule.groups)
    tiles |= {"ROWS": max(tiles.pop("ELEMENTS") // columns, 1), "COLUMNS": columns, "CHOICES": next_power_of_2(choices)}
    sizes = {"EXPERTS": experts, "TOP_K": choices - rule.shared, "SHARED": rule.shared}
    sizes |= {"GROUPS": rule.groups, "KEPT": rule.kept, "WIDTH": width}
    return choose_experts.bind(SCORE=rule.score, BIASED=biased, RENORMALIZE=rule.renormalize, **sizes, **tiles)


def _choose(
    table: Tiles, logits: Tensor, weights: Tensor, routes: Tensor, rule: Rule, bias: Tensor | None, *scales: float
) -> None:
    """Fills `weights` and `routes`, which are contiguous and [tokens, choices]."""
    tokens, experts = logits.shape
    launch = _plan(table, experts, routes.shape[1], rule, bias is not None)
    grid = (cdiv(tokens, launch.constants["ROWS"]),)
    launch(grid, logits.contiguous(), weights if bias is None else bias, weights, routes, tokens, *scales)


def select(
    logits: Tensor, weights: Tensor, routes: Tensor, rule: Rule, bias: Tensor | None, scale: float, shared_weight: float
) -> None:
    _choose(SELECT_TILES, logits, weights, routes, rule, bias, scale, shared_weight)


def route(
    logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, scale: float
) -> None:
    _choose(ROUTE_TILES, logits, weights, routes, ungrouped(sigmoid, renormalize), bias, scale, 0.0)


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
