"""Dense LoRA in the real engine."""

import itertools
from collections.abc import Sequence

from sglang_xpu import ops
from sglang_xpu.bench import tables
from sglang_xpu.ops.core.spec import LLAMA_8B, of_kind
from sglang_xpu.ops.lora.spec import LoraLinear
from tools.performance import bars
from tools.performance.results import Row, read

LAYERS, ADAPTERS, REQUESTS, PROMPT = 32, 4, 8, 512  # of workload A
ON_XPU = ("triton", "csgmv")
MEASURES = {
    "Per token, eager": ("eager", "token_ms"),
    "Per token, graph": ("graph", "token_ms"),
    "Prefill": ("eager", "prefill_ms"),
}


def _costs(rows: Sequence[Row], title: str, workload: str) -> dict[str, float]:
    """By back end."""
    mode, time = MEASURES[title]
    return {r["backend"]: r[time] for r in tables.costs(rows) if (r["mode"], r["workload"]) == (mode, workload)}


def _beside_best(rows: Sequence[Row], title: str, workload: str, peers: Sequence[str]) -> str:
    cost = _costs(rows, title, workload)
    best = min(peers, key=cost.__getitem__)
    return f"{cost['xpu']:.2f} ms, against {cost[best]:.2f} ms with SGLang's `{best}`"


def _floor(title: str, bytes_per_second: float) -> float:
    """The milliseconds that moving workload A's LoRA bytes takes at the device's copy speed."""
    layers, tokens = of_kind(LoraLinear, ops.examples()[LLAMA_8B]), REQUESTS * (PROMPT if title == "Prefill" else 1)
    weights = sum(each.rank * (each.inputs * len(each.widths) + sum(each.widths)) for each in layers)
    row = sum(each.inputs + 2 * sum(each.widths) for each in layers)
    row -= sum(2 * sum(each.widths) for each in layers if each.feeds_silu)  # the activation reads these anyway
    return LAYERS * 2 * (ADAPTERS * weights + tokens * row) / bytes_per_second * 1e3


def _summary() -> str:
    results = read("lora_serving")

    def line(title: str, workload: str) -> list[str]:
        cost = _costs(results["rows"], title, workload)
        peers = (min(cost.keys() & some, key=cost.__getitem__) for some in (ON_XPU, (*ON_XPU, "triton_v2")))
        limit = f"{_floor(title, results['bytes_per_second']):.2f}" if workload == "A" else ""
        return [title, workload, f"{cost['xpu']:.2f}", *(f"{cost[peer]:.2f} (`{peer}`)" for peer in peers), limit]

    head = [
        "Time that LoRA adds, ms",
        "Workload",
        "Ours",
        "SGLang's best on an XPU",
        "SGLang's best",
        "The hardware's limit",
    ]
    shown = ((title, workload) for title in MEASURES for workload in "ABC" if _costs(results["rows"], title, workload))
    return tables.table(head, itertools.starmap(line, shown))


def _matrix() -> str:
    rows = read("lora_matrix")["rows"]

    def cell(model: str, workload: str, title: str) -> str:
        mode, time = MEASURES[title]
        chosen = [row for row in rows if (row["model"], row["mode"], row["workload"]) == (model, mode, workload)]
        cost, digits = _costs(chosen, title, workload), 2 if mode == "graph" else 1
        off = {row["backend"]: row[time] * row["spread"][time] for row in chosen}
        return " / ".join(
            f"{cost[backend]:.{digits}f} ±{off[backend] + off[tables.NO_LORA]:.{digits}f}"
            for backend in ("xpu", *ON_XPU)
        )

    keys = dict.fromkeys((row["model"], row["workload"]) for row in rows)
    return tables.table(["Model", "Batch", *MEASURES], ([*key, *(cell(*key, t) for t in MEASURES)] for key in keys))


def blocks() -> dict[str, str]:
    return {"summary": _summary(), "serving": tables.serving(read("lora_serving")["rows"]), "matrix": _matrix()}


def headline() -> str:
    rows = read("lora_serving")["rows"]
    lines = ([title, *(_beside_best(rows, title, workload, ON_XPU) for workload in "AB")] for title in MEASURES)
    return tables.table(["Time that LoRA adds", "512 tokens in, 64 out", "1,024 in, 128 out"], lines)


def plot() -> str:
    rows, marks = read("lora_serving")["rows"], []
    for panel, title in enumerate(MEASURES):
        cost, left = _costs(rows, title, "A"), 10 + 280 * panel
        marks.append(bars.text(left, 7, f"{title}: ms added", ' font-weight="bold"'))
        for line, backend in enumerate(sorted(cost, key=cost.__getitem__)):
            top, width = 32 + bars.LINE * line, 140 * cost[backend] / max(cost.values())
            marks += [
                bars.text(left, top, backend),
                bars.bar(left + 66, top, width, bars.COLOURS[0] if backend == "xpu" else "#aaa"),
                bars.text(left + 71 + width, top, f"{cost[backend]:.2f}"),
            ]
    return bars.picture(136, marks)
