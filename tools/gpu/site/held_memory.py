"""With RIG_MEMORY_GIB set, the GPU passes for a card of that size. torch gets all but 1 GiB, as under a driver."""

import os

GIB = 1 << 30


def hold(device):
    if "RIG_MEMORY_GIB" not in os.environ:
        return
    cuda, card = device.torch.cuda, int(os.environ["RIG_MEMORY_GIB"]) * GIB
    real = cuda.mem_get_info

    def mem_get_info(*args):
        cuda.set_per_process_memory_fraction((card - GIB) / real(*args)[1])
        return card - cuda.memory_reserved(), card

    cuda.mem_get_info = mem_get_info
    device.get_device_memory_capacity = lambda kind=None: card >> 20


HOOKS = {"sglang.srt.utils.device": hold}
