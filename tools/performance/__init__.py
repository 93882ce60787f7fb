"""Writes the manual's tables and plots from the committed results: python -m tools.performance

Each module in `TOPICS` formats the results of some benchmarks. Its `blocks` returns the rows that docs/performance.md
shows, by the name of their mark. Its `details` returns the full tables, by title, which `--print` prints under the
module's docstring.
"""

from pathlib import Path

from tools.performance import (
    a_series,
    attention,
    cards,
    diffusion,
    gdn,
    lora,
    marks,
    memory,
    modelled,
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
TOPICS = {
    module.__name__.rpartition(".")[2]: module
    for module in (tokens, attention, quant, lora, moe, gdn, sampling, a_series, diffusion, ops, start, modelled)
}


def pages() -> dict[Path, str]:
    """Returns the text that each file should hold."""
    measured = {name: text for topic in (*TOPICS.values(), memory) for name, text in topic.blocks().items()}
    blocks = {
        ROOT / "README.md": {"tokens": tokens.headline()},
        ROOT / "docs/performance.md": measured,
        ROOT / "docs/quantisation.md": perplexity.blocks(),
        ROOT / "docs/cards.md": cards.blocks(),
        ROOT / "docs/models.md": models.blocks(),
    }
    text = {page: marks.filled(page.read_text(), own) for page, own in blocks.items()}
    return text | {ROOT / "docs/lora-cost.svg": lora.plot(), ROOT / "docs/token-time.svg": tokens.plot()}


def details(topic: str) -> str:
    """Returns a topic's method and all of its tables, as Markdown."""
    module = TOPICS[topic]
    tables = (f"### {title}\n\n{table}" for title, table in module.details().items())
    return "\n\n".join([f"## {topic}", module.__doc__.strip(), *tables])
