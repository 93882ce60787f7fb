"""Chooses the few work-groups whose counts stand for a whole grid.

The groups of a grid can differ a lot. In causal attention their length grows along one axis, and in a ragged grid many
exit at once. So a cheap survey first finds how many instructions each group runs. Groups of about the same length form
a stratum, and a sample of each stratum is scaled by its share of that stratum's instructions.
"""

from dataclasses import dataclass

import numpy as np

STRATA = 4  # the most in one grid
GAP = 1.25  # Two strata are at least this many times apart in length.
BUSY = 1 / 4  # A stratum keeps cores busy if its mean length is at least this share of the longest stratum's.
# A sample runs about this many instructions in all, so a short kernel gets a large one. It has this many threads.
SAMPLE_INSTRUCTIONS, FEWEST_THREADS, MOST_THREADS = 1_000_000, 32, 512

_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Survey:
    """The size of a survey. A larger grid is surveyed only in part."""

    threads: int
    fewest_groups: int

    def groups(self, warps: int) -> int:
        return max(self.threads // warps, self.fewest_groups)


SURVEY, SLOW_SURVEY = Survey(threads=2048, fewest_groups=128), Survey(threads=128, fewest_groups=8)


@dataclass(frozen=True)
class Stratum:
    sample: np.ndarray  # indices into the surveyed groups
    scale: float  # the stratum's instructions over the sample's
    groups: int
    busy: bool


def spread(total: int, count: int) -> np.ndarray:
    """Returns `count` indices below `total`, one from each of that many equal ranges.

    The place within a range varies, because a fixed stride could always meet the same head or the same split. The
    second half mirrors the first, which makes the mean exact for a length that grows evenly along any axis.
    """
    if count >= total:
        return np.arange(total)
    ranges = np.arange(count)
    starts, ends = ranges * total // count, (ranges + 1) * total // count
    picks = starts + ((0.5 + ranges * _GOLDEN_RATIO) % 1 * (ends - starts)).astype(np.int64)
    picks[::-1][: count // 2] = total - 1 - picks[: count // 2]
    return picks


def strata(lengths: np.ndarray, warps: int) -> list[Stratum]:
    """Divides groups by `lengths`, the instructions that a thread of each runs. The longest stratum comes first."""
    order = np.argsort(-lengths, kind="stable")
    ratios = lengths[order[:-1]] / lengths[order[1:]]
    widest = np.argsort(-ratios, kind="stable")[: STRATA - 1]
    parts = np.split(order, np.sort(widest[ratios[widest] >= GAP]) + 1)
    found = []
    for members in parts:
        mean = lengths[members].mean()
        threads = int(np.clip(SAMPLE_INSTRUCTIONS / mean, FEWEST_THREADS, MOST_THREADS))
        sample = members[spread(len(members), max(threads // warps, 2))]
        scale = lengths[members].sum() / lengths[sample].sum()
        found.append(Stratum(sample, float(scale), len(members), bool(mean >= BUSY * lengths[parts[0]].mean())))
    return found
