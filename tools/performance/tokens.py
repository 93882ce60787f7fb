"""The speed of the whole engine, from `python -m benchmarks.tokens`.

Each engine has the GPU to itself, and uses one stream. A step's time is the median of five spans of 32 tokens, with the
least and the most. torch's profiler gives the time in kernels and the launches, for batches of up to 32,768 tokens.
The share of the limit is the time to read the weights, the adapters and the KV cache, divided by a step's time. A batch
that the default KV cache cannot hold has no row. The MoE model's peer uses Marlin for attention's projections.
"""

import collections
from collections.abc import Callable

from sglang_xpu.bench import tables
from tools.performance import bars
from tools.performance.results import FOLDER, Row, figure, read

Key = tuple[str, str, int, int, int]  # model, setup, adapters, requests and context

OURS, UNQUANTISED = "int4", "16 bits"  # our two setups; the others are peers
# The plot's groups of kernels, by how a kernel's name starts. The first match counts.
PARTS = {
    "Quantised matmuls": ("quant_", "fused_row", "fused_tile"),
    "Experts": ("expert_", "choose_experts", "sum_choices", "group_pairs", "count_pairs", "place_pairs"),
    "Attention": ("paged_", "store_kv"),
    "Gated delta net": ("gdn_", "conv_"),
    "Norms, rope and LoRA": ("fused_", "rms_norm", "norm_rotate", "rotate_", "gated_activation", "lora_"),
    "Sampling": ("sampling_",),
    "Others, with lm_head": ("",),
}
GAPS = "Between kernels"
# With one request, these kernels also compute a matmul, so the plot counts them as matmuls.
WITH_MATMUL = {"Llama-3.1-8B": ("fused_rope", "fused_swiglu"), "Qwen3.5-27B": ("fused_swiglu", "fused_linear")}


def _rows() -> dict[Key, Row]:
    runs = sorted((read(file.stem)["rows"] for file in FOLDER.glob("tokens_*.json")), key=lambda run: run[0]["setup"])
    rows = (row for run in runs for row in run)
    return {(*r["setup"].split(", ", 1), r["adapters"], r["requests"], r["context"]): r for r in rows}


def _rate(row: Row | None) -> str:
    return f"{row['requests'] * 1e3 / row['token_ms']:,.0f}" if row else ""


def headline() -> str:
    rows = _rows()
    columns = {"One request": (0, 1, 1024), "With an adapter": (4, 1, 1024), "At 16,384 tokens": (0, 1, 16384)}
    columns["Eight requests, four adapters"] = 4, 8, 1024
    shown = dict.fromkeys(key[:2] for key in rows if key[1] in (OURS, UNQUANTISED))
    lines = ([", ".join(key), *(_rate(rows.get((*key, *load))) for load in columns.values())] for key in shown)
    return tables.table(["Tokens per second", *columns], lines)


def _ratios(rows: dict[Key, Row], time: Callable[[Row], float]) -> str:
    """Returns a table of each setup's time, relative to our int4 engine without adapters."""
    loads, lines = sorted({key[3:] for key in rows}, key=lambda load: load[::-1]), []
    for model, setup, adapters in dict.fromkeys(key[:3] for key in rows if key[1:3] != (OURS, 0)):
        pairs = ((rows.get((model, setup, adapters, *load)), rows.get((model, OURS, 0, *load))) for load in loads)
        cells = [figure(time(other) / time(ours)) if other and ours else "" for other, ours in pairs]
        lines.append([model, f"{setup}, with adapters" if adapters else setup, *cells])
    return tables.table(["Model", "Setup", *("{} x {:,}".format(*load) for load in loads)], lines)


def _steps(rows: dict[Key, Row]) -> str:
    lines = (
        [
            model,
            f"{requests} x {context:,}",
            f"{row['token_ms']:.2f}",
            f"{row['first_token_ms']:,.0f}",
            f"{row['floor_ms'] / row['token_ms']:.0%}",
        ]
        for (model, setup, adapters, requests, context), row in rows.items()
        if (setup, adapters) == (OURS, 0) and (requests, context) in ((1, 1024), (32, 1024), (1, 16384))
    )
    times = "Step, ms", "Time to first token, ms"
    return tables.table(["Model, in int4", "Requests x context", *times, "Share of the hardware's limit"], lines)


def blocks() -> dict[str, str]:
    rows = _rows()
    short = {key: row for key, row in rows.items() if key[0] == "Llama-3.1-8B" and key[3:] in ((1, 1024), (8, 1024))}
    return {
        "token_ratios": _ratios(rows, lambda row: row["token_ms"]),
        "kernel_ratios": _ratios(short, tables.kernel_ms),
        "steps": _steps(rows),
    }


def details() -> dict[str, str]:
    return {"Every setup and batch": tables.tokens([*_rows().values()])}


def _parts(model: str, row: Row) -> dict[str, float]:
    found: dict[str, float] = collections.defaultdict(float)
    for name, (_, microseconds) in row["kernels"].items():
        name = "quant_" if row["requests"] == 1 and name in WITH_MATMUL.get(model, ()) else name
        found[next(part for part, starts in PARTS.items() if name.startswith(starts))] += microseconds / 1e3
    return found | {GAPS: max(row["token_ms"] - sum(found.values()), 0)}


def plot() -> str:
    shown = {
        f"{model}, {requests} x {context:,}{', adapters' if adapters else ''}": _parts(model, row)
        for (model, setup, adapters, requests, context), row in _rows().items()
        if setup == OURS and requests <= 8 and context == 1024 and row["kernels"]
    }
    return bars.stacked(shown, [*PARTS, GAPS], "ms")
