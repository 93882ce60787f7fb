"""Writes the tables of docs/cards.md from `sglang-xpu check`'s own arithmetic: python -m tools.cards"""

import sys

from sglang_xpu import simulator


def column(card: str, count: int) -> dict:
    """In a process of its own: `check` imports SGLang once, for one card."""
    simulator.install()
    simulator.fit(simulator.CARDS[card])
    from tools.cards import fitting, sizes

    print(f"{count} x {card}", file=sys.stderr)
    return {name: fitting.best(recipe, count) for name, recipe in sizes.MODELS.items()}
