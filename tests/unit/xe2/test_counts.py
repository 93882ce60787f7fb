"""The counts equal those worked out by hand, whether or not the values are computed."""

import numpy as np
import pytest

from tests.unit.xe2.listings import offsets_from, program, send
from tools import xe2
from tools.xe2 import dataflow, machine

LANES = np.arange(16, dtype="i4")
WALK = f"""
    {offsets_from(1)}
    L1:
    {send("load.ugm.d32.a64", "r20", "r40")}
    math.exp (16|M0) r21.0<1>:f r20.0<1;1,0>:f
    add (16|M0) r40.0<1>:q r40.0<1;1,0>:q 64:w
    (W) add (1|M0) (gt)f0.0 r11.0<1>:d r11.0<0;1,0>:d -1:w
    (W&f0.0) jmpi L1
"""
both_ways = pytest.mark.parametrize("values", [True, False])


def walk(trips, warps=1):
    trips = np.repeat(np.array(trips, "i4"), warps)[:, None]
    return program(WALK, np.zeros(4096, "u1"), warps=warps, groups=len(trips) // warps, r10=8 * LANES, r11=trips)


@both_ways
@pytest.mark.parametrize("batch_threads", [4, 512])
def test_a_loop(monkeypatch, values, batch_threads):
    monkeypatch.setattr(machine, "BATCH_THREADS", batch_threads)
    made = walk([3, 1, 5], warps=2)
    counts, load = xe2.count(made.launch, values=values), made.index_of("load.ugm.d32.a64")
    assert (counts.threads, counts.runs[0], counts.runs[made.index_of("math.exp")]) == (6, 6, 18)
    assert (counts.bytes[load], counts.lines[load]) == (18 * 64, 18 * 2)
    assert (counts.lengths - counts.lengths[1]).tolist() == [2 * 2 * 5, 0, 2 * 4 * 5]
    assert counts.lengths.sum() == counts.runs.sum()
    assert [buffer.name for buffer in counts.buffers] == ["registers", "memory"]
    assert [np.bincount(xe2.buffer_of(lines)).tolist() for lines in counts.read] == [[64, 4], [64, 2], [64, 6]]
    assert [np.bincount(xe2.buffer_of(lines)).tolist() for lines in counts.written] == [[64]] * 3
    traced = [lines for at, lines in counts.trace if at == load]
    assert (np.array(traced) - traced[0][0]).tolist() == [[0, 1], [1, 2], [2, 3]]
    assert 2 * len(counts.trace) == counts.lengths[0]


def test_lengths_of_chosen_groups():
    lengths = xe2.lengths(walk([3, 1, 5]).launch, [(2, 0, 0), (1, 0, 0)])
    assert lengths.tolist() == xe2.count(walk([5, 1]).launch).lengths.tolist()


def test_counting_skips_what_steers_nothing():
    made = walk([1])
    for_addresses, for_branches = (dataflow.needed(made.launch.kernel, each) for each in (True, False))
    assert made.index_of("math.exp") not in for_addresses and made.index_of("load.ugm.d32.a64") not in for_addresses
    assert made.index_of("r40.0<1;1,0>:q 64:w") in for_addresses - for_branches


@both_ways
@pytest.mark.parametrize(("stride", "rounds"), [(0, 1), (4, 1), (8, 2), (64, 16), (68, 1)])
def test_bank_conflicts(values, stride, rounds):
    line = send("load.slm.d32.a32", "r20", "r10", registers=(1, 0, 1))
    made = program(line, shared_bytes=2048, warps=3, r10=stride * LANES)
    assert xe2.count(made.launch, values=values).bank_rounds.sum() == 3 * rounds


@both_ways
def test_an_address_that_passes_through_shared_memory_and_a_disabled_lane(values):
    """Only lanes 0 to 3 replace their offsets, and an unmasked instruction then reads those of all lanes."""
    body = f"""
        {send("store.slm.d32.a32", "null", "r10", "r11", registers=(1, 1, 0))}
        {send("load.slm.d32.a32", "r12", "r10", registers=(1, 0, 1))}
        cmp (16|M0) (ge)f0.0 null<1>:d r10.0<1;1,0>:d 16:w
        (f0.0) goto (16|M0) L1 L1
        mov (16|M0) r12.0<1>:d 0:w
        (W) {offsets_from(1, "r12")}
        {send("load.ugm.d16u32.a64", "r20", "r40", prefix="(W)")}
        L1:
        join (16|M0) L2
        L2:
    """
    made = program(body, np.zeros(1024, "u1"), shared_bytes=64, r10=4 * LANES, r11=64 * LANES)
    assert xe2.count(made.launch, values=values).lines[made.index_of("d16u32")] == 13


@both_ways
@pytest.mark.parametrize("result_registers", [8, 0], ids=["load", "prefetch"])
def test_a_block_counts_what_is_inside_its_surface(values, result_registers):
    header = np.array([0, 0, 127, 9, 127, 24, 0, 15 << 8 | 15], "i4")  # 10 of its 16 rows, each across two lines
    line = send("load_block2d.ugm.d16.a64", "r12", "r10", lanes=1, registers=(1, 0, result_registers))
    made = program("(W) mov (1|M0) r10.0<1>:q r1.1<0;1,0>:q\n" + line, np.zeros(1280, "u1"), r10=header)
    counts, at = xe2.count(made.launch, values=values), made.index_of("block2d")
    assert (counts.bytes[at], counts.lines[at]) == (320, 20)
