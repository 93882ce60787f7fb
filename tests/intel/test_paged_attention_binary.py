"""What only the machine code of paged attention's block loads can show."""

import numpy as np
import pytest
import torch

from sglang_xpu import device
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.comparison import TOLERANCE, distance
from sglang_xpu.ops.paged_attention import cases, reference
from sglang_xpu.ops.paged_attention.kernels import dispatch
from sglang_xpu.ops.paged_attention.layout import Cache
from sglang_xpu.ops.paged_attention.spec import PagedAttention
from tools import xe2
from tools.intel import interpret, launches

pytestmark = pytest.mark.simulator

LAYER = PagedAttention(torch.float16, 4, 1, 64, 64, page_size=64)
FAR = 2**25  # This many slots take 4 GiB, and are more rows than a 2D block message can address.


def moved_far(pool):
    """Returns the pool after FAR empty slots, which take no memory because they are never touched."""
    whole = torch.from_numpy(np.zeros((FAR + len(pool), *pool.shape[1:]), np.float16))
    whole[FAR:] = pool
    return whole


def test_pages_beyond_4_gib_are_read_and_written():
    given = cases.build_decode(Maker("cpu", LAYER.dtype), LAYER, (100, 3))
    cache = Cache(*map(moved_far, given["cache"][:2]))
    batch, slots = given["batch"]._replace(table=given["batch"].table + FAR), given["slots"] + FAR
    # `interpret.running` would copy the pools.
    with launches.building(lambda launch: xe2.run(interpret.prepare(launch)), device.FAMILIES["bmg"]):
        got = dispatch.decode(**given | {"cache": cache, "batch": batch, "slots": slots})
    assert distance(got, reference.decode(**given), TOLERANCE[LAYER.dtype]) <= 1
    assert torch.equal(cache.values[slots], given["v"])
