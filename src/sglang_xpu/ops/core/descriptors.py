"""Which matrices a tensor descriptor may stand for."""

# Intel's compiler turns a descriptor's loads into 2D block loads. On shorter rows those give garbage, and no error.
SHORTEST_ROW_BYTES = 64


def describable(width: int, stride: int, itemsize: int) -> bool:
    """For rows of `width` elements that lie `stride` apart. The first must also start on 16 bytes."""
    return (width | stride) * itemsize % 16 == 0 and width * itemsize >= SHORTEST_ROW_BYTES and stride >= width
