"""What the cases of quantised matmuls and of the experts cannot show."""

import pytest
import torch

from sglang_xpu import device as devices
from sglang_xpu import ops
from sglang_xpu.ops.core import invariance, launch
from sglang_xpu.ops.core.cases import FLOATS, Maker
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.core.comparison import TOLERANCE, distance
from sglang_xpu.ops.experts import cases as expert_cases
from sglang_xpu.ops.experts.kernels.dispatch import experts
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.matmul import cases, fallback, reference
from sglang_xpu.ops.matmul.kernels import dispatch
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.weight import Segment

INT4 = Int4(128)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("code", ["int4", "int8", "fp8", "mxfp4"])
def test_the_unpacking_kernel_decodes_every_code_exactly(code, dtype, device):
    codec = CODECS[code](32)
    codes = torch.arange(256).remainder(2**codec.bits).to(codec.parts(dtype)["codes"].dtype)
    if code == "fp8":
        codes[codes % 128 == 127] = 0
    parts = {"codes": codes[None], "scales": torch.full((1, 8), 127 if code == "mxfp4" else 1)}
    weight = Segment.of(codec, parts, dtype)
    assert torch.equal(
        dispatch.unpack(weight.map(lambda each: each.to(device)), dtype).cpu(), weight.decode().to(dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", [Fp8(64), Fp8(), Int4(64), Int8()], ids=str)
def test_the_self_check_of_quantised_experts_leaves_room_for_16_bit_rounding(form, dtype, device):
    """Otherwise it would reject right kernels for some models."""
    op, layer = ops.declared()["experts"], ExpertLayer(dtype, 8, 2, 128, 192, formats=(form, form), adapted=True)
    largest = [case for case in op.checked_cases([layer]) if case.label.startswith("tokens=145 ")]
    assert len(largest) == 2 and all(compare(op, case, op.triton, device) < 0.9 for case in largest)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("code", ["int4", "int8", "fp8"])
def test_the_self_check_meets_every_code_alone_in_each_place_of_a_word(code, zeros):
    form = CODECS[code](128, zeros=zeros and code != "fp8")
    for each in cases.checked(code, QuantMatmul(torch.bfloat16, 4096, 1024, form)):
        weight = each.build(Maker("cpu", each.dtype))["weight"]
        alone = reference.values(weight).count_nonzero(1) <= 32 // form.bits
        met = set(weight.tensors[0][alone].view(torch.int32).flatten().tolist())
        right = range(0, 256, 0x11) if code == "int4" else {*range(256)} - {127, 255} if code == "fp8" else range(256)
        assert met == {int.from_bytes([byte] * 4, signed=True) for byte in right}


@pytest.mark.parametrize(("rows", "outputs"), [(1, 32), (3, 32), (3, 21), (100, 32)])
@pytest.mark.parametrize("form", [Int4(128, scale_dtype=torch.float16), Fp8(128), Int8()], ids=str)
def test_a_scale_that_is_finer_than_the_model_s_dtype_is_not_rounded(form, rows, outputs, device):
    """The float32 sums show it, where a result in bfloat16 would hide it."""
    ours, right = (cases.build(Maker(on, torch.bfloat16), rows, outputs, 256, form) for on in (device, "cpu"))
    sums = dispatch.prepare(**ours, in_parts=True).run().sum(0).cpu()
    torch.testing.assert_close(sums.double(), reference.exact(**right), rtol=0, atol=1e-4)


def test_a_large_layer_is_unpacked_a_slab_at_a_time(device, monkeypatch):
    monkeypatch.setattr(dispatch, "SCRATCH", 256 * 32)
    ours, right = (
        cases.build(Maker(on, torch.float32), cases.DEQUANTISE_ROWS, 600, 32, INT4, bias=True) for on in (device, "cpu")
    )
    slabs = []
    with launch.intercept(lambda each: (slabs.append(each.args[0].numel()), each.run())):
        out = dispatch.linear(**ours)
    assert distance(out.cpu(), reference.linear(**right), TOLERANCE[torch.float32]) <= 1
    assert slabs == [256 * 32, 256 * 32, 88 * 32]


def test_inputs_of_another_width_are_refused(device):
    arguments = cases.build(Maker(device, torch.float16), 2, 16, 128, INT4)
    with pytest.raises(ValueError, match="128 columns, and its input 64"):
        dispatch.linear(arguments["x"][:, :64], arguments["weight"])


@pytest.mark.parametrize("shape", [(0, 128), (2, 3, 128)])
def test_inputs_may_have_any_leading_shape(shape, device):
    make = Maker(device, torch.float32)
    weight, x = cases.random_weight(make, INT4, 16, 128), make.normal(*shape)
    torch.testing.assert_close(dispatch.linear(x, weight), fallback.linear(x, weight))


def launched(run, arguments):
    found = []
    with launch.intercept(found.append):
        run(**arguments)
    return found


@pytest.mark.parametrize("gpu_family", devices.FAMILIES)
def test_a_few_tokens_take_the_experts_two_launches_and_no_sort(gpu_family):
    arguments = expert_cases.build(Maker("meta", torch.bfloat16), ExpertLayer(torch.bfloat16, 128, 8, 2048, 768), 4)
    with devices.assume(devices.FAMILIES[gpu_family]):
        assert [each.kernel.name for each in launched(experts, arguments)] == ["expert_row"] * 2


@pytest.fixture
def invariant():
    invariance.want(True)
    yield
    invariance.want(False)


@pytest.mark.parametrize("outputs", [8, 32])  # Intel loads these in different ways
def test_under_invariance_a_row_gets_the_same_bits_in_any_batch(outputs, invariant, device):
    x, weight = cases.build(Maker(device, torch.bfloat16), 260, outputs, 1280, INT4).values()
    assert all(torch.equal(dispatch.linear(x[:rows], weight)[:1], dispatch.linear(x[:1], weight)) for rows in (9, 260))
    layer = ExpertLayer(torch.bfloat16, 2, 2, 128, 32, formats=(INT4, INT4))
    many = expert_cases.build(Maker(device, torch.bfloat16), layer, 20)
    one = many | {name: many[name][:1] for name in ("x", "routes", "weights")}
    assert torch.equal(experts(**many)[:1], experts(**one))
