"""What every result says about where it was measured."""

import torch
import triton

from sglang_xpu import device


def describe_rig():
    return {"device": device.current().name, "torch": torch.__version__, "triton": triton.__version__}
