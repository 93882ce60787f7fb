"""One gated delta layer of Qwen3.5-4B with random tensors, and the plugin's ways of running it."""

import torch

from sglang_xpu import ops, settings
from sglang_xpu.ops.gdn.layout import Ring

KEY_HEADS, HEADS, SIZE, WIDTH, RING = 16, 32, 128, 4, 16
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
DEVICE = settings.device_kind()
OURS = {name: op.triton for name, op in ops.declared().items()}


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def count(stop, step=1):
    return torch.arange(0, stop, step, dtype=torch.int32, device=DEVICE)


class Layer:
    def __init__(self, sequences, length=1):
        tokens = sequences * length
        self.length = length
        self.qkvz, self.ba = normal(tokens, CHANNELS + HEADS * SIZE), normal(tokens, 2 * HEADS)
        self.qkv = self.qkvz[:, :CHANNELS].contiguous()
        heads = self.qkv.unflatten(1, (-1, SIZE)).split([KEY_HEADS, KEY_HEADS, HEADS], 1)
        self.q, self.k, self.v = (x.contiguous() for x in heads)
        self.b, self.a = (x.contiguous() for x in self.ba.chunk(2, 1))
        self.conv_weight, self.norm_weight = normal(CHANNELS, WIDTH), normal(SIZE)
        self.log_rate, self.bias = normal(HEADS, dtype=torch.float32), normal(HEADS)
        self.conv_pool = normal(sequences, CHANNELS, WIDTH - 1)
        self.pool = normal(sequences, HEADS, SIZE, SIZE, dtype=torch.float32)
        self.slots, self.starts = count(sequences), count(tokens + 1, length)
        self.resumed = self.slots >= 0
        # The cursors are spread evenly, so one call costs what an average step does.
        self.ring = Ring(
            normal(sequences, HEADS, RING, SIZE, dtype=torch.float32),
            normal(sequences, KEY_HEADS, RING, SIZE, dtype=torch.float32) * SIZE**-0.5,
            -normal(sequences, HEADS, RING, dtype=torch.float32).abs(),
            self.slots % RING,
            torch.zeros_like(self.slots),
        )
        self.inputs = self.q, self.k, self.v, self.a, self.b, self.log_rate, self.bias, self.pool, self.slots


def cold(sequences):
    """Enough layers that their states together are ten times an H100's cache."""
    return [Layer(sequences) for _ in range(max(256 // sequences, 4))]


def step(x, ring=None):
    weights = x.conv_weight, x.log_rate, x.bias, x.norm_weight, 1e-6
    return OURS["gdn.step"](x.qkvz, x.ba, x.conv_pool, *weights, x.pool, x.slots, ring)


def buffered_step(x):
    return step(x, x.ring)


def decode(x):
    return OURS["gdn.decode"](*x.inputs)


def buffered(x):
    return OURS["gdn.buffered"](*x.inputs, x.ring)


def prefill(x):
    return OURS["gdn.prefill"](*x.inputs, x.starts)


def conv_prefill(x):
    return OURS["conv.prefill"](x.qkv, x.conv_pool, x.slots, x.starts, x.resumed, x.conv_weight, None, True)
