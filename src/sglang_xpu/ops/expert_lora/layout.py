"""The size of the tables that the align fills."""

from sglang_xpu.ops.core.tiles import cdiv


def blocks_needed(pairs: int, experts: int, block: int) -> int:
    """Room for one slot's pairs, however they are routed."""
    return cdiv(pairs + experts * (block - 1), block)
