"""Formats the perplexity of a model that is quantised at load, from `python -m benchmarks.perplexity`."""

import math
import statistics

from sglang_xpu.bench.tables import table
from tools.performance.results import read

LABELS = {
    "bfloat16": "16 bits",
    "head": "Only the tied head, in int8",
    "head in fp8": "Only the tied head, in fp8 (not used)",
    "fp8": "`--quantization fp8`",
    "int4": "`--quantization int4`",
    "nearest": "auto-round's int4, without calibration, and a 16-bit head",
}


def _line(name: str, losses: list[float], base: list[float]) -> list[str]:
    gaps = [loss - other for loss, other in zip(losses, base, strict=True)]
    rise, error = math.exp(statistics.mean(gaps)), statistics.stdev(gaps) / math.sqrt(len(gaps))
    change = f"{rise - 1:+.2%} ± {rise * error:.2%}" if any(gaps) else "-"
    return [LABELS[name], f"{math.exp(statistics.mean(losses)):.2f}", change]


def blocks() -> dict[str, str]:
    losses = read("perplexity")["losses"]
    lines = (_line(name, losses[name], losses["bfloat16"]) for name in LABELS)
    return {"perplexity": table(["Weights", "Perplexity", "Against 16 bits"], lines)}
