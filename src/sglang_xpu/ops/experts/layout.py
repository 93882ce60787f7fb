"""The experts' arguments other than their weights."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Nonlinearity(NamedTuple):
    """The activation between the two matmuls. `name` is one of these:

    silu, gelu, gelu_tanh  that function of the gate, times up
    relu2                  relu(gate) squared, times up
    clamped                gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1)
    """

    name: str = "silu"
    # The order of gate_up's rows: all of gate and then all of up ("halves"), interleaved ("alternate"), or "ungated".
    rows: str = "halves"
    limit: float = 0.0  # if not 0, the gate is first clamped to at most this, and up to [-limit, limit]
    alpha: float = 1.0


SILU = Nonlinearity()

# A hook takes a matmul's inputs, its results [tokens, top_k, outputs], the routing weights and the routes. It adds to
# the results in place, and must not depend on them, because it may be given zeros that are added in later.
Hook = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class Hooks(NamedTuple):
    after_gate_up: Hook  # its inputs are [tokens, hidden]
    after_down: Hook  # its inputs are [tokens * top_k, intermediate], and the results are already weighted
