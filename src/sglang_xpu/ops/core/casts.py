"""A cast that avoids a fault in Intel's GPU compiler (IGC)."""

import triton
import triton.language as tl


@triton.jit
def cast_reduced(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns `x.to(DTYPE)`, for values that every thread of a warp holds alike, such as a reduction's results.

    With warps of 16, IGC 2.40 merges adjacent casts of such values to float16 into one vector cast, and then writes all
    but the first result to the wrong place. It merges no float16 arithmetic, so adding zero keeps the casts apart. The
    sum cannot be optimised away, because it turns -0 into +0.
    """
    x = x.to(DTYPE)
    if tl.float16 == DTYPE:
        x += tl.zeros_like(x)
    return x
