"""Each thread gets its IDs and the launch's arguments where `.ze_info` says, and a bad launch is an error."""

import dataclasses

import numpy as np
import pytest

from tests.unit.xe2.listings import END, send
from tools import xe2

ZE_INFO = """
kernels:
  - name: test
    execution_env: {grf_count: 256, simd_size: 16, inline_data_payload_size: 32}
    payload_arguments:
      - {arg_type: arg_bypointer, offset: 0, size: 8, arg_index: 0, addrmode: stateless}
      - {arg_type: const_base, offset: 8, size: 8}
      - {arg_type: group_count, offset: 32, size: 12}
      - {arg_type: arg_byvalue, offset: 44, size: 4, arg_index: 1}
    per_thread_payload_arguments:
      - {arg_type: local_id, offset: 0, size: 64}
"""
# Each thread stores its group's IDs, the grid, the scalar argument, its last local ID, and a constant.
LISTING = f"""
    (W) mov (1|M0) r2.0<1>:ud 0x0:ud
    {send("load.ugm.d32x4t.a32.ca.cc.bti[255]", "r3", "r2", lanes=1, prefix="(W)")}
    (W) mul (1|M0) r2.0<1>:ud r0.8<0;1,0>:ub 0x40:uw
    {send("load.ugm.d32x8t.a32.ca.cc.bti[255][A+0x20]", "r4", "r2", lanes=1, prefix="(W)")}
    (W) mov (1|M0) r5.0<1>:q r1.1<0;1,0>:q
    {send("load.ugm.d32x1t.a64", "r6", "r5", lanes=1, prefix="(W)")}
    (W) mov (1|M0) r7.0<1>:d r0.1<0;1,0>:d
    (W) mov (2|M0) r7.1<1>:d r0.6<1;1,0>:d
    (W) mov (4|M0) r7.3<1>:d r3.0<1;1,0>:d
    (W) mov (1|M0) r7.7<1>:d r4.15<0;1,0>:uw
    (W) mov (1|M0) r7.8<1>:d r6.0<0;1,0>:d
    (W) add (1|M0) r5.0<1>:q r1.0<0;1,0>:q r2.0<0;1,0>:ud
    {send("store.ugm.d32x16t.a64", "null", "r5", "r7", lanes=1, registers=(1, 1, 0), prefix="(W)")}
    {END}
"""


def launch(out, ze_info=ZE_INFO):
    kernel = xe2.Kernel(LISTING, ze_info, "test", constants=np.int32(77).tobytes())
    return xe2.Launch(kernel, (4, 5, 6), 2, [xe2.Pointer(out.reshape(-1).view("u1"), offset=64), np.int32(-9)])


@pytest.fixture
def out():
    return np.zeros((3, 16), "i4")


def test_what_each_thread_gets(out):
    xe2.run(launch(out), [(3, 1, 2)])
    assert out[:, :9].tolist() == [[0] * 9, [3, 1, 2, 4, 5, 6, -9, 15, 77], [3, 1, 2, 4, 5, 6, -9, 31, 77]]


def test_all_groups_run_with_x_fastest(out):
    groups = xe2.count(launch(out)).groups
    assert (len(groups), groups[1], groups[4], groups[-1]) == (120, (1, 0, 0), (0, 1, 0), (3, 4, 5))
    assert xe2.count(dataclasses.replace(launch(out), grid=(0,))).runs.sum() == 0


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"arguments": [None]}, "lacks argument 1"),
        ({"arguments": [None, np.int64(1)]}, "argument 1 must be a NumPy scalar of 4 bytes"),
        ({"arguments": [np.int64(1), np.int32(1)]}, "argument 0 must be a Pointer"),
        ({"shared_bytes": 131073}, "may have 131072 bytes of shared memory"),
        ({"warps": 64}, "may have 32 threads"),
        ({"grid": (3,)}, r"has no group \(3, 0, 0\)"),
    ],
)
def test_a_bad_launch(out, change, complaint):
    with pytest.raises(xe2.Error, match=complaint):
        xe2.run(dataclasses.replace(launch(out), **change), [(3, 0, 0)])


@pytest.mark.parametrize("known", ["const_base", "local_id", "stateless"])
def test_an_unknown_payload_argument_is_an_error(out, known):
    with pytest.raises(xe2.Unsupported, match="unknown payload argument"):
        xe2.run(launch(out, ZE_INFO.replace(known, "printf_buffer")))
