"""Decides whether a kernel may load a matrix through a Triton tensor descriptor."""

# Intel's compiler turns a descriptor's loads into 2D block loads. On rows shorter than this, those loads silently
# return wrong values.
SHORTEST_ROW_BYTES = 64
# Intel's Triton rounds a descriptor's base down to 64 bytes, and widens its rows by as much: up to 48 bytes. The
# hardware's rules forbid rows that are then wider than their stride.
BASE_ALIGNMENT, MOST_WIDENING = 64, 48


def describable(width: int, stride: int, itemsize: int) -> bool:
    """Returns whether a descriptor can load rows of `width` elements that are `stride` elements apart.

    The caller must also check that the first row is aligned to 16 bytes.
    """
    row_bytes, stride_bytes = width * itemsize, stride * itemsize
    room = 0 if stride_bytes % BASE_ALIGNMENT == 0 else MOST_WIDENING
    return (row_bytes | stride_bytes) % 16 == 0 and SHORTEST_ROW_BYTES <= row_bytes <= stride_bytes - room
