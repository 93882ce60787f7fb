"""MiniMax H3."""

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, figure, measured, read


def _attention(row: Row) -> list[str]:
    rates = (measured(row, name) for name in ("ours", "flash", "cudnn"))
    gains = (figure(row["ours"] / row[name]) for name in ("flash", "cudnn"))
    return [f"{row['rows']:,}", str(row["heads"]), *rates, *gains]


def _fusion(row: Row) -> list[str]:
    return [f"`{row['op']}`", row["form"], measured(row, "us"), measured(row, "torch_us"), f"{row['of_copy']:.0%}"]


def blocks() -> dict[str, str]:
    kernels, block = read("diffusion_kernels"), read("diffusion_block")
    ways = {"Ours": "ours_ms", "Unfused, torch's flash": "unfused_flash_ms", "Unfused, cuDNN": "unfused_cudnn_ms"}
    return {
        "attention": table(
            ["Rows", "Heads", "Ours", "torch's flash", "cuDNN", "Over flash", "Over cuDNN"],
            map(_attention, kernels["attention_tflops"]),
        ),
        "fusions": table(
            ["Op", "Form", "Ours, µs", "torch, µs", "Share of the hardware's limit"], map(_fusion, kernels["fusions"])
        ),
        "block": table(
            ["Block", "ms", "Over ours"],
            ([way, measured(block, key), figure(block[key] / block["ours_ms"])] for way, key in ways.items()),
        ),
    }
