"""A slot loads any codec's parts, wherever it is told to keep them. The engine's tests load real checkpoints."""

import pytest
import torch

from sglang_xpu.weights.codec import Part
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.plain import PLAIN, Plain
from sglang_xpu.weights.layouts import ROWS, TRANSPOSED
from sglang_xpu.weights.loading import placement
from sglang_xpu.weights.loading.placement import Placement, Shard
from sglang_xpu.weights.loading.slot import Slot
from sglang_xpu.weights.loading.window import Window
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.readers.compressed_tensors import PACKED
from sglang_xpu.weights.refusal import Refusal
from sglang_xpu.weights.stored import Scheme

DTYPE = torch.bfloat16


class TwoLevels(Plain):
    """A format that the loader has never met: small integer scales, under a float16 one for each 256 columns."""

    name = "two levels"

    def parts(self, dtype):
        return {
            "codes": Part(torch.uint8, 1, ROWS),
            "scales": Part(torch.uint8, self.group, TRANSPOSED),
            "block_scales": Part(torch.float16, 256, TRANSPOSED),
        }

    def decode(self, parts, dtype=torch.float32):
        scales = parts["scales"].repeat_interleave(self.group, -1)
        return parts["codes"].to(dtype) * scales * parts["block_scales"].repeat_interleave(256, -1)


def random_window(codec, outputs, inputs):
    """Returns a module as a model's loader receives it."""
    parts = {}
    for name, part in codec.parts(DTYPE).items():
        shape = outputs, part.width(inputs)
        parts[name] = (torch.rand(shape) if part.dtype.is_floating_point else torch.randint(16, shape)).to(part.dtype)
    matrix = Matrix(
        "module", codec, outputs, inputs, lambda rows, _: {name: each[rows] for name, each in parts.items()}
    )
    return Window.whole(matrix, matrix.shape, DTYPE)


def values(window):
    return window.onto.values(torch.float32)


def new_slot(codec, *shape, **options):
    return Slot(torch.nn.Module(), "weight", shape, [(shape[-2], Placement(codec, shape[-1]))], DTYPE, **options)


def test_a_shard_of_a_format_with_two_levels_of_scales():
    slot, source = new_slot(TwoLevels(32), 24, 256), random_window(TwoLevels(32), 24, 512)
    slot.put(slot.window(), source[:, 256:])
    assert torch.equal(slot.weight().only.decode(), values(source)[:, 256:])
    with pytest.raises(Refusal, match="the groups of module do not fit"):
        slot.put(slot.window(), source[:, 128:384])


def test_experts_are_kept_only_in_the_memory_that_the_slot_is_given():
    given = []

    def allocate(shape, dtype):
        given.append(torch.zeros(shape, dtype=dtype))
        return given[-1]

    slot = new_slot(Int4(32, zeros=True), 3, 16, 64, allocate=allocate)
    source = random_window(Int4(32, scale_dtype=torch.float16), 16, 64)
    slot.put(slot.window()[2], source)
    slot.finish_loading()
    assert slot.codecs == (source.onto.codec,)
    assert {each.data_ptr() for each in slot.layer.parameters()} <= {each.data_ptr() for each in given}
    weight = slot.weight().only
    assert torch.equal(weight.of_experts(2).decode(), values(source)) and not weight.of_experts(0).decode().any()


def test_a_copy_may_cross_segments():
    segments = [(8, Placement(PLAIN, 64)), (16, Placement(Int4(32), 64))]
    slot, source = Slot(torch.nn.Module(), "weight", (24, 64), segments, DTYPE), random_window(Int4(32), 24, 64)
    slot.put(slot.window(), source)
    first, second = slot.weight().segments
    assert torch.equal(first.decode(dtype=DTYPE), values(source)[:8].to(DTYPE))
    assert torch.equal(second.decode(), values(source)[8:])
    assert slot.layer.weight is second.tensors[0]  # a model must not take it for the whole 16-bit weight


def test_an_update_reaches_the_rounded_scales_and_is_never_rounded_itself():
    codec = Int4(32, scale_dtype=torch.float16)
    slot = new_slot(codec, 8, 64, needs_rounded_scales=lambda codec: True)
    slot.put(slot.window(), random_window(codec, 8, 64))
    slot.finish_loading()
    held, update = slot.weight().only, random_window(codec, 8, 64)
    slot.put(slot.window(), update)
    assert torch.equal(held.decode(), values(update))
    assert torch.equal(held.rounded_scales, held.tensor("scales").to(DTYPE))
    assert sum(each.nbytes for each in slot.layer.parameters()) == held.nbytes + held.rounded_scales.nbytes
    with pytest.raises(Refusal, match=r"scales in torch.float32, which its layer holds in torch.float16"):
        slot.put(slot.window(), random_window(Int4(32, scale_dtype=torch.float32), 8, 64))


def test_qwen3_5_s_first_module_has_three_of_its_layer_s_four_outputs():
    schemes, shard = [Scheme(PACKED, Int4(128)), Scheme(PACKED, Fp8())], Shard(256, 256, DTYPE)
    found = placement.segments(schemes, [32, 32, 64, 64], shard)
    assert found == [(128, Placement(Int4(128), 256)), (64, Placement(Fp8(), 256))]
