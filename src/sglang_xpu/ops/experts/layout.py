"""What the experts take beside their weights, which lie as `quant.layout` says."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Nonlinearity(NamedTuple):
    """silu, gelu, gelu_tanh  that function of the gate, times up
    relu2                  the gate's positive part, squared, times up
    clamped                gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1)
    """

    name: str = "silu"
    rows: str = "halves"  # gate_up holds all gates and then all ups; "alternate" takes turns; "ungated" has no up
    limit: float = 0.0  # if not 0, the gate is first held below it, and up within it
    alpha: float = 1.0


SILU = Nonlinearity()

# Takes a product's inputs, its results [tokens, top_k, outputs] to add to, the router's weights and the routes.
Hook = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class Hooks(NamedTuple):
    after_gate_up: Hook  # its inputs are [tokens, hidden]
    after_down: Hook  # its inputs are [tokens * top_k, intermediate], and the results are already weighted
