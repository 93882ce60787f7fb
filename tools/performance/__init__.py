"""Draws the manual's figures from the committed results: python -m tools.performance"""

from pathlib import Path

from tools import marks
from tools.performance import (
    a_series,
    attention,
    cards,
    diffusion,
    gdn,
    lora,
    memory,
    models,
    moe,
    ops,
    perplexity,
    quant,
    sampling,
    start,
    tokens,
)

ROOT = Path(__file__).parents[2]


def pages() -> dict[Path, str]:
    """What each file should hold."""
    parts = tokens, attention, quant, lora, moe, gdn, a_series, diffusion, ops, start
    every = {name: text for part in parts for name, text in part.blocks().items()}
    blocks = {
        ROOT / "README.md": {"tokens": tokens.headline(), "headline": lora.headline()},
        ROOT / "docs/performance.md": every,
    }
    blocks[ROOT / "docs/sampling.md"] = sampling.blocks()
    blocks[ROOT / "docs/memory.md"] = memory.blocks()
    blocks[ROOT / "docs/rounding.md"] = perplexity.blocks()
    blocks[ROOT / "docs/cards.md"] = cards.blocks()
    blocks[ROOT / "docs/models.md"] = models.blocks()
    text = {page: marks.filled(page.read_text(), own) for page, own in blocks.items()}
    return text | {ROOT / "docs/lora-cost.svg": lora.plot(), ROOT / "docs/token-time.svg": tokens.plot()}
