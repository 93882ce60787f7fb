"""Branches of threads and of lanes (vISA, GOTO.md), barriers, and the search for a missing one."""

import numpy as np
import pytest

from tests.unit.xe2.listings import BARRIER, execute, program, send
from tools import xe2
from tools.xe2 import machine

LANES = np.arange(16, dtype="i4")
COUNT_DOWN = """
    L1:
    (W) add (1|M0) r20.0<1>:d r20.0<0;1,0>:d r10.0<0;1,0>:d
    {inside}
    (W) add (1|M0) (gt)f0.0 r10.0<1>:d r10.0<0;1,0>:d -1:w
    (W&f0.0) jmpi L1
"""
STORE = send("store.slm.d32.a32", "null", "r12", "r14", registers=(1, 1, 0))
LOAD = send("load.slm.d32.a32", "r21", "r13", registers=(1, 0, 1))


def test_if_and_else_within_a_thread():
    body = """
        cmp (16|M0) (lt)f0.0 null<1>:d r10.0<1;1,0>:d 5:w
        (~f0.0) goto (16|M0) L1 L1
        mov (16|M0) r20.0<1>:d 1:w
        (W) add (1|M0) r21.0<1>:d r21.0<0;1,0>:d 1:w
        goto (16|M0) L1 L2
        L1:
        join (16|M0) L2
        mov (16|M0) r20.0<1>:d 2:w
        (W) add (1|M0) r21.1<1>:d r21.1<0;1,0>:d 1:w
        L2:
        join (16|M0) L3
        L3:
        add (16|M0) r20.0<1>:d r20.0<1;1,0>:d 10:w
    """
    given = np.stack([LANES, LANES * 0, LANES + 5])
    result = execute(body, r10=given, warps=3)
    assert (result.get(20, "i4") == np.where(given < 5, 11, 12)).all()
    assert result.get(21, "i4", 2).tolist() == [[1, 1], [1, 0], [0, 1]]  # A branch with no lane is skipped.


def test_each_lane_leaves_a_loop_in_its_own_time():
    body = """
        L1:
        add (16|M0) r20.0<1>:d r20.0<1;1,0>:d 2:w
        add (16|M0) (gt)f0.0 r10.0<1>:d r10.0<1;1,0>:d -1:w
        (f0.0) goto.b (16|M0) L2 L1
        L2:
        join (16|M0) L3
        L3:
        add (16|M0) r20.0<1>:d r20.0<1;1,0>:d 1:w
    """
    trips = np.stack([LANES + 1, LANES % 3 + 1])
    assert (execute(body, r10=trips, warps=2).get(20, "i4") == 2 * trips + 1).all()


@pytest.mark.parametrize("batch_threads", [4, 512])
@pytest.mark.parametrize("inside", ["", BARRIER], ids=["no barrier", "barrier"])
def test_each_group_makes_its_own_number_of_trips(monkeypatch, batch_threads, inside):
    monkeypatch.setattr(machine, "BATCH_THREADS", batch_threads)
    trips = np.repeat(np.array([3, 1, 7, 2, 5], "i4"), 2)[:, None]
    result = execute(COUNT_DOWN.format(inside=inside), r10=trips, warps=2, groups=5)
    assert (result.get(20, "i4", 1) == trips * (trips + 1) // 2).all()


def exchange(between, after="", reads=(1, 0), groups=2):
    """Each of two threads stores its 16 numbers to shared memory, and loads those of thread `reads[itself]`."""
    own = 4 * np.arange(32, dtype="i4").reshape(2, 16)
    return execute(
        STORE + between + LOAD + after,
        warps=2,
        groups=groups,
        shared_bytes=128,
        r12=np.tile(own, (groups, 1)),
        r13=np.tile(own[list(reads)], (groups, 1)),
        r14=np.arange(32 * groups, dtype="i4").reshape(-1, 16),
    )


def test_threads_exchange_values_across_a_barrier_within_their_group():
    assert exchange(BARRIER).get(21, "i4")[:, 0].tolist() == [16, 0, 48, 32]


def test_a_thread_waits_at_a_barrier_for_one_that_is_later_in_the_code():
    body = f"""
        (W) cmp (1|M0) (eq)f0.0 null<1>:d r0.8<0;1,0>:ub 1:w
        (W&f0.0) jmpi L1
        {BARRIER}{LOAD}
        (W) jmpi L2
        L1:
        {STORE}{BARRIER}
        L2:
    """
    result = execute(body, warps=2, shared_bytes=64, r12=4 * LANES, r13=4 * LANES, r14=LANES + 7)
    assert (result.get(21, "i4")[0] == LANES + 7).all()


@pytest.mark.parametrize(("between", "after"), [("", ""), ("", BARRIER), (BARRIER, STORE)])
def test_a_missing_barrier_is_a_fault(between, after):
    with pytest.raises(xe2.Fault, match=r"barrier is missing.*load\.slm.*store\.slm"):
        exchange(between, after)


def test_a_thread_needs_no_barrier_to_read_what_it_wrote():
    assert exchange("", reads=(0, 1)).get(21, "i4")[:, 0].tolist() == [0, 16, 32, 48]


def test_threads_may_use_different_bytes_of_one_word():
    body = send("store.slm.d16u32.a32", "null", "r12", "r14", registers=(1, 1, 0))
    body += send("load.slm.d16u32.a32", "r21", "r12", registers=(1, 0, 1))
    result = execute(body, warps=2, shared_bytes=64, r12=np.stack([4 * LANES, 4 * LANES + 2]), r14=LANES)
    assert (result.get(21, "i4") == LANES).all()


def test_another_groups_barrier_does_not_hide_a_race():
    only_in_group_0 = f"(W) cmp (1|M0) (ne)f0.0 null<1>:d r0.1<0;1,0>:d 0:w\n(W&f0.0) jmpi L1{BARRIER}L1:\n"
    assert exchange(only_in_group_0, groups=1).get(21, "i4")[0, 0] == 16
    with pytest.raises(xe2.Fault, match="barrier is missing"):
        exchange(only_in_group_0)


def test_a_barrier_that_a_thread_never_reaches_is_a_fault():
    with pytest.raises(xe2.Fault, match="ended while others wait"):
        execute(COUNT_DOWN.format(inside=BARRIER), r10=np.array([[1], [2]], "i4"), warps=2)


def test_a_wait_without_a_signal_is_a_fault():
    with pytest.raises(xe2.Fault, match="has not signalled"):
        execute("(W) sync.bar 0x0")


def test_an_endless_loop_is_a_fault():
    with pytest.raises(xe2.Fault, match="has not ended after 1000 instructions"):
        xe2.run(program("L1:\n(W) jmpi L1").launch, step_limit=1000)
