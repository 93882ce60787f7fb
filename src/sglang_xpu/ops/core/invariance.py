"""Whether a row must get the same bits in any batch. An op with kernels for different batch sizes then keeps to one."""

from sglang_xpu import device

_wanted = False


def wanted() -> bool:
    """On a token's path, call it inside a `device.planned` function."""
    return _wanted


def want(on: bool) -> None:
    global _wanted
    _wanted = on
    device.replan()
