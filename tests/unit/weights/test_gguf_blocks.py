"""Each of ggml's types becomes a codec's parts with exactly the values that the `gguf` package gives it."""

import gguf
import numpy as np
import pytest
import torch

from sglang_xpu.weights.gguf import blocks
from sglang_xpu.weights.loading.placement import Shard, common
from sglang_xpu.weights.loading.slot import Slot
from sglang_xpu.weights.loading.window import Window
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal
from sglang_xpu.weights.stored import Scheme
from sglang_xpu.weights.weight import Segment

COLUMNS = 768
each_type = pytest.mark.parametrize("kind", blocks.TYPES)


def random_rows(kind, rows):
    """Returns rows of random blocks and their values. Blocks with a scale that is not finite are left out."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    size, nbytes = gguf.GGML_QUANT_SIZES[ggml_type]
    count = rows * COLUMNS // size
    raw = np.random.default_rng(0).integers(0, 256, (2 * count + 16, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(raw, ggml_type)
    valid = np.isfinite(values).all(1)
    if kind == "MXFP4":  # we take 2 ** -127, which is subnormal, for zero, and 255 is the standard's NaN
        valid &= (raw[:, 0] > 0) & (raw[:, 0] < 255)
    return tuple(torch.from_numpy(each[valid][:count]).view(rows, -1) for each in (raw, values))


@each_type
@pytest.mark.parametrize("run", [256, 32])
def test_random_blocks_decode_exactly(kind, run, device):
    """There are enough blocks to have every code, small scale and vector of a grid, and subnormal scales."""
    raw, values = random_rows(kind, 320)
    codec, parts = blocks.codec(kind, run), blocks.unpack(kind, raw.to(device), run)
    described = codec.parts(torch.bfloat16)
    assert {name: (each.dtype, each.shape) for name, each in parts.items()} == {
        name: (part.dtype, (len(raw), part.width(COLUMNS))) for name, part in described.items()
    }
    assert max(part.span for part in described.values()) <= run
    segment, chosen = Segment.of(codec, parts, torch.bfloat16), torch.tensor([319, 0, 7, 7])
    assert torch.equal(segment.decode().cpu(), values)
    assert torch.equal(segment.decode(chosen.to(device)).cpu(), values[chosen])


@each_type
def test_a_weight_takes_little_more_memory_than_its_file(kind):
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    most = {"IQ1": 2.05, "IQ2": 1.15, "IQ3": 1.15}.get(kind[:3], 1.05)
    assert blocks.codec(kind).nbytes((512, 2048), torch.bfloat16) <= most * 512 * 2048 // size * nbytes


def placed(kind, inputs):
    return common([Scheme(object(), blocks.codec(kind))], Shard(inputs, COLUMNS, torch.bfloat16))


@each_type
@pytest.mark.parametrize("inputs", [768, 384, 48])
def test_an_expert_s_shard_may_split_a_block_or_a_group(kind, inputs):
    raw, values = random_rows(kind, 4)
    matrix = Matrix("down", blocks.codec(kind), 4, COLUMNS, lambda rows, device: blocks.unpack(kind, raw[rows]))
    slot = Slot(torch.nn.Module(), "weight", (2, 4, inputs), [(4, placed(kind, inputs))], torch.bfloat16)
    slot.put(slot.window()[1], Window.whole(matrix, matrix.shape, torch.bfloat16)[:, COLUMNS - inputs :])
    slot.finish_loading()
    experts = slot.weight().only
    assert experts.codec.name == matrix.codec.name
    assert torch.equal(experts.of_experts(1).decode(), values[:, -inputs:]) and not experts.of_experts(0).decode().any()


@pytest.mark.parametrize("inputs", [24, 12])
def test_a_shard_that_would_need_padding_is_refused(inputs):
    with pytest.raises(Refusal, match=f"q4_k.* {inputs} "):
        placed("Q4_K", inputs)
