"""Sampling in float64, by sorting.

Tokens are ranked by logit, and equal logits by the lower id. The filters all look at the whole distribution, and each
keeps a run of the first tokens. The kept tokens then race: each takes a random time with an exponential distribution,
and the largest probability / time wins, which draws each in proportion to its probability.

A token's time is a hash of the seed, the position and the token, so a draw owes nothing to its batch.
"""

import torch
from torch import Tensor

LARGEST = 1e38  # an infinite logit counts as this
WORD = 0xFFFFFFFF


def _mix(word: Tensor) -> Tensor:
    """A permutation of 32-bit words, held in int64, in which each bit of the input reaches every bit of the output."""
    word = word & WORD
    word = (word ^ word >> 16) * 0x21F0AAAD & WORD
    word = (word ^ word >> 15) * 0x735A2D97 & WORD
    return word ^ word >> 15


def random_words(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """32 random bits for each element of the three tensors, which broadcast."""
    low = _mix(seeds ^ 0x3C6EF372)
    inner = _mix(_mix((seeds >> 32) + low) ^ positions)
    return _mix(_mix(tokens ^ _mix(low + inner)) + inner)


def race(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
    slack: float = 0.0,
) -> Tensor:
    """[rows, vocabulary]: each token's score, or 0 if a filter drops it. `slack` loosens top-p and min-p by a share."""
    scores = torch.zeros_like(logits, dtype=torch.float64)
    for row, values in enumerate(logits.double().nan_to_num(-torch.inf, LARGEST, -torch.inf).clamp(max=LARGEST)):
        request = row * len(seeds) // len(logits)
        values, tokens = values.sort(descending=True, stable=True)
        weights = ((values - values[0]) / temperatures[request]).exp().nan_to_num(0.0)
        before, top_p = weights.cumsum(0) - weights, top_ps[request].item()
        kept = torch.arange(len(tokens)) < top_ks[request]
        kept &= (before <= top_p * (1 + slack) * weights.sum()) | (top_p >= 1)
        kept &= (weights >= min_ps[request].item() * (1 - slack)) | (weights == 1)
        uniform = (random_words(seeds[request], positions[row], tokens).double() + 0.5) / 2**32
        scores[row, tokens] = kept * weights / -torch.log1p(-uniform)
    return scores


def draw(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """An int32 token for each row of `logits` [rows, vocabulary], which is left as it is.

    `positions` is [rows]. The others are [requests], and each request has an equal run of rows. A logit of NaN counts
    as -inf, and a row with nothing else gives token 0.
    """
    return race(logits, temperatures, top_ks, top_ps, min_ps, seeds, positions).argmax(1).int()
