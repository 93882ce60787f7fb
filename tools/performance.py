"""Draws the LoRA tables and plot of docs/performance.md from the committed results: python -m tools.performance"""

import json
import re
from pathlib import Path

from sglang_xpu.bench import tables
from sglang_xpu.ops.lora import cases
from sglang_xpu.ops.models import MODELS

ROOT = Path(__file__).parents[1]
LAYERS, ADAPTERS, REQUESTS, PROMPT = 32, 4, 8, 512  # of workload A
MEASURES = {
    "Per token, eager": ("eager", "token_ms"),
    "Per token, graph": ("graph", "token_ms"),
    "Prefill": ("eager", "prefill_ms"),
}


def by_backend(rows, title, workload):
    mode, time = MEASURES[title]
    return {
        row["backend"]: row[time] for row in tables.costs(rows) if (row["mode"], row["workload"]) == (mode, workload)
    }


def ratios(rows, peers):
    def cell(title, workload):
        cost = by_backend(rows, title, workload)
        best = min(peers, key=cost.get)
        return f"{cost['xpu'] / cost[best]:.2f} of `{best}`'s"

    return [[cell(title, workload) for workload in "AB"] for title in MEASURES]


def floors(results):
    """The milliseconds that moving workload A's LoRA bytes takes at the device's copy speed."""
    model = MODELS[0]
    weights = sum(model.lora_rank * (inputs * len(widths) + sum(widths)) for inputs, widths in cases.layers(model))
    row = sum(inputs + 2 * sum(widths) for inputs, widths in cases.layers(model))
    moved = (LAYERS * 2 * (ADAPTERS * weights + tokens * row) for tokens in (REQUESTS, REQUESTS, REQUESTS * PROMPT))
    return [count / results["bytes_per_second"] * 1e3 for count in moved]


def summary(results):
    rows = results["rows"]
    on_xpu, any_device = ratios(rows, ["triton", "csgmv"]), ratios(rows, ["triton_v2", "triton", "csgmv"])
    lines = [
        [title, f"{by_backend(rows, title, 'A')['xpu']:.2f}", f"{floor:.2f}", ", ".join(near), ", ".join(far)]
        for title, floor, near, far in zip(MEASURES, floors(results), on_xpu, any_device, strict=True)
    ]
    head = [
        "Cost of LoRA",
        "Ours, A (ms)",
        "Memory floor (ms)",
        "Best peer that runs on an XPU: A, B",
        "Best peer: A, B",
    ]
    return tables.table(head, lines)


def headline(results):
    lines = zip(MEASURES, ratios(results["rows"], ["triton", "csgmv"]), strict=True)
    head = ["Time that LoRA adds", "Ours, beside SGLang's best Triton back end for an XPU"]
    return tables.table(head, [[title, cells[0]] for title, cells in lines])


def plot(results):
    marks = []
    for panel, title in enumerate(MEASURES):
        cost, left = by_backend(results["rows"], title, "A"), 10 + 280 * panel
        marks.append(f'<text x="{left}" y="20" font-weight="bold">{title}: ms added</text>')
        for line, backend in enumerate(sorted(cost, key=cost.get)):
            top, width = 32 + 24 * line, 140 * cost[backend] / max(cost.values())
            colour = "#0068b5" if backend == "xpu" else "#aaa"
            marks += [
                f'<text x="{left}" y="{top + 13}">{backend}</text>',
                f'<rect x="{left + 66}" y="{top}" width="{width:.0f}" height="18" fill="{colour}"/>',
                f'<text x="{left + 71 + width:.0f}" y="{top + 13}">{cost[backend]:.2f}</text>',
            ]
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="840" height="136" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="840" height="136" fill="white"/>', *marks, "</svg>\n"])


def pages():
    """What each file should hold."""
    results = json.loads((ROOT / "benchmarks/results/lora_serving.json").read_text())
    blocks = {"headline": headline(results), "summary": summary(results), "serving": tables.serving(results["rows"])}

    def filled(page):
        pattern = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
        return re.sub(pattern, lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page.read_text(), flags=re.S)

    text = {page: filled(page) for page in (ROOT / "README.md", ROOT / "docs/performance.md")}
    return text | {ROOT / "docs/lora-cost.svg": plot(results)}


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content)
