"""Lets an engine on the rig serve int4 with Marlin, as a peer. It names its types through the absent sgl_kernel."""

import collections

# 4 bits with a zero of 8, as sgl_kernel numbers its types
INT4 = collections.namedtuple("Type", "id size_bits")(4 << 8 | 8 << 17 | 1 << 50, 4)


def know_int4(utils):
    utils.scalar_types.uint4b8 = INT4
    utils.get_scalar_types = lambda: (utils.ScalarType, utils.scalar_types)


HOOKS = {"sglang.srt.layers.quantization.utils": know_int4}
