"""One of the two products of SGLang's expert kernel."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import Spec


@dataclass(frozen=True)
class ExpertProduct(Spec):
    top_k: int
    inputs: int
    outputs: int
    down: bool  # whether it has a row for each pair of token and expert, and weights its result
    tiles: tuple[tuple[str, int], ...]
