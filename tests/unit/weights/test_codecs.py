"""Each codec decodes as its format is defined, and its layouts give back what was written to them."""

import dataclasses

import pytest
import torch

from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.matmul.cases import random_weight
from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.codecs._ggml import GgmlCodec
from sglang_xpu.weights.codecs.codebook_quants import CodebookCodec
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.weight import Segment, Weight, on_device

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
# Each format's weights from its parts, written from its definition. Every part has been expanded to a value a column.
DEFINITIONS = {
    "plain": lambda codes: codes.double(),
    "int4": lambda codes, scales, zeros=8: (codes.double() - zeros) * scales,
    "int8": lambda codes, scales, zeros=0: (codes.double() - zeros) * scales,
    "fp8": lambda codes, scales: codes.view(torch.float8_e4m3fn).double() * scales,
    "mxfp4": lambda codes, scales: E2M1[codes.long()] * scales.view(torch.float8_e8m0fnu).double(),
    "nvfp4": lambda codes, scales, row_scales: (
        E2M1[codes.long()] * scales.view(torch.float8_e4m3fn).double() * row_scales
    ),
}
VARIANTS = [kind() for kind in CODECS.values()] + [
    Int4(32, zeros=True),
    Int8(64, zeros=True, scale_dtype=torch.float16),
]
COLUMNS = 160  # the last group of 64 is short

each_variant = pytest.mark.parametrize("codec", VARIANTS, ids=str)


def defined(codec, parts):
    spans = {name: part.span or COLUMNS for name, part in codec.parts(torch.float32).items()}
    expanded = {name: parts[name].repeat_interleave(span, -1)[..., :COLUMNS] for name, span in spans.items()}
    return DEFINITIONS[codec.name](**expanded)


# test_gguf_blocks.py holds ggml's formats to the `gguf` package.
@pytest.mark.parametrize(
    "codec", [each for each in VARIANTS if not isinstance(each, GgmlCodec | CodebookCodec)], ids=str
)
def test_the_torch_decoder_follows_the_definition(codec, device):
    every_code = codec.every_code(COLUMNS, torch.Generator().manual_seed(0))
    for parts in every_code, random_weight(Maker("cpu", torch.bfloat16), codec, 3, 40, COLUMNS).read():
        on_the_device = {name: values.to(device) for name, values in parts.items()}
        torch.testing.assert_close(
            codec.decode(on_the_device).cpu().double(), defined(codec, parts), rtol=2**-23, atol=0
        )


@pytest.mark.parametrize("codec", [each for each in VARIANTS if each.name != "plain"], ids=str)
def test_the_case_has_every_code_at_about_one_size(codec):
    parts = codec.every_code(COLUMNS, torch.Generator().manual_seed(0))
    codes = codec.codes(parts) if isinstance(codec, GgmlCodec) else parts["codes"]
    if isinstance(codec, CodebookCodec):
        codes = codes << 7 | codec.magnitudes(parts)
    assert len(codes.unique()) == 2**codec.bits - (2 if codec.name == "fp8" else 0)  # fp8 has two NaNs
    sizes = codec.decode(parts).abs().amax(1)
    assert sizes.max() <= 4 * sizes[sizes > 0].min() and (sizes > 0).float().mean() >= min(0.8, 1 - 2**-codec.bits)


@each_variant
def test_random_weights_keep_the_size_of_their_inputs(codec):
    values = random_weight(Maker("cpu", torch.float16), codec, 256, 1024).decode()
    assert 0.5 < values.square().sum(1).mean().sqrt() < 2


@each_variant
@pytest.mark.parametrize("experts", [(), (3,)], ids=["dense", "experts"])
def test_any_range_of_rows_can_be_written_and_read(codec, experts):
    shape = (*experts, 75, COLUMNS)
    source = random_weight(Maker("cpu", torch.float16), codec, *shape)
    copy = Segment.allocate(codec, shape, torch.float16, on_device(torch.device("cpu")))
    assert copy.nbytes == codec.nbytes(shape, torch.float16) and not copy.decode().any()
    for rows in slice(33, 75), slice(0, 5), slice(5, 33):
        copy.write(rows, source.read(rows))
    chosen = torch.tensor([74, 0, 31, 31])
    assert torch.equal(copy.decode(), source.decode())
    assert torch.equal(copy.decode(chosen), source.decode()[..., chosen, :])
    if experts:
        assert torch.equal(copy.of_experts(torch.tensor([2, 0])).decode(), source.decode()[[2, 0]])


@pytest.mark.parametrize("zeros", [False, True])
def test_int8_adopts_int4_exactly(zeros):
    source = random_weight(Maker("cpu", torch.float16), Int4(32, zeros), 16, COLUMNS)
    wider = Int8(32, zeros=True)
    assert torch.equal(wider.decode(wider.adopt(source.codec, source.read())), source.decode())


def test_a_weight_gives_each_segment_its_rows_of_the_bias():
    make, bias = Maker("cpu", torch.float16), torch.arange(24.0)
    weight = Weight((random_weight(make, Int4(32), 16, 64), random_weight(make, Int8(), 8, 64))).with_bias(bias)
    assert [segment.bias.tolist() for segment in weight.segments] == [bias[:16].tolist(), bias[16:].tolist()]
    with pytest.raises(ValueError, match="2 segments"):
        weight.only  # noqa: B018


def test_codecs_of_two_formats_differ_even_with_the_same_options():
    assert len({Int4(32), Int8(32), dataclasses.replace(Int4(64), group=32)}) == 2
