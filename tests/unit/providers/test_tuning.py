"""The tuner's logic, under a clock that counts programs instead of time."""

import dataclasses
import itertools
import json
import math

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path
from torch.utils.flop_counter import FlopCounterMode

from sglang_xpu import device, ops, providers
from sglang_xpu.bench.tuner import Step, Tuner
from sglang_xpu.cli import main
from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.core import launch, tiles
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.fused.spec import FusedNorm, FusedSwiglu, Projection
from sglang_xpu.ops.lora.kernels import dispatch, plans
from sglang_xpu.ops.lora.spec import LoraLinear
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.ops.paged_attention.spec import PagedAttention
from sglang_xpu.providers import inputs, tuned
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8

SIZES = tuned.ModelSizes(torch.float32, hidden=16, heads=1, kv_heads=1, head_size=16, vocab=8)
MODEL = (SIZES, Activation(torch.float32, 1024))
OP = ops.declared()["activation"]
LARGER, SMALLER = (Step(OP, "activation", "ELEMENTS", size) for size in (4096, 512))


def programs(calls, graph):
    grids = []
    with launch.intercept(lambda each: grids.append(math.prod(each.grid))):
        calls[0]()
    return sum(grids) or 0.5  # torch launches none of ours, and so wins


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(providers.registry(), "preferred", {})
    yield tuned.path(SIZES)
    tiles.adopt({})


def test_only_a_faster_value_is_kept_and_the_server_takes_it(file):
    tuner = Tuner(MODEL, file, programs)
    assert "kept" not in tuner.take(SMALLER)
    assert tuner.take(LARGER) == "0.50 of the time: kept"
    assert "kept" in tuner.take(Step(OP))
    assert tiles.adopted() == {}

    tuned.apply((dataclasses.replace(SIZES, hidden=32),))
    assert tiles.adopted() == {}
    tuned.apply(MODEL)
    assert tiles.TABLES["activation"].pick()["ELEMENTS"] == 4096
    assert providers.choice("activation").why == "measured fastest"


def test_one_lucky_sample_is_not_a_gain(file):
    samples = iter([0.1, 1.0, *[1.0] * 6])
    assert Tuner(MODEL, file, lambda calls, graph: next(samples)).take(SMALLER) == "1.00 of the time"


def test_a_faster_value_that_is_wrong_is_dropped(file):
    with launch.intercept(lambda each: each.constants["ROWS"] == 4 or each.run()):
        assert Tuner(MODEL, file, programs).take(LARGER).startswith("dropped: Mismatch")
    assert tuned.read(file).tiles == {}


def fused(width, form=None):
    out_proj, gate_up_proj = (Projection.of(width, widths, form, rank=4) for widths in ((width,), (width, width)))
    common = torch.float32, width, 0.0, out_proj, 1
    return FusedNorm(*common), FusedSwiglu(*common, gate_up_proj)


def test_a_table_is_timed_and_checked_in_each_op_that_it_changes(file):
    """The table belongs to the plain norm, but only a norm between two adapted layers shares its row."""

    def warps(calls, graph):
        found = []
        with launch.intercept(lambda each: found.append(each.binding.options["num_warps"])):
            calls[0]()
        return sum(found)

    specs, step = (SIZES, *fused(32)), Step(ops.declared()["fused.norm"], "fused:norm", "shared_warps", 8)
    tuned.save(file, tuned.Tuning({step.table: {step.name: 16}}))
    assert step in Tuner(specs, file).steps()
    with launch.intercept(lambda each: each.constants.get("OWNERS", 1) > 1 or each.run()):
        assert Tuner(specs, file, warps).take(step).startswith("dropped: Mismatch")
    assert Tuner(specs, file, warps).take(step).endswith("kept")


def test_someone_else_s_product_is_not_timed_with_the_fused_ops():
    for name in "fused.norm", "fused.swiglu":
        op = ops.declared()[name]
        arguments = op.timed_cases(fused(32))[0].build(Maker("meta", torch.float32))
        with launch.intercept(lambda each: None), FlopCounterMode(display=False) as counter:
            op.triton(**arguments)
        assert counter.get_total_flops() == 0


@pytest.mark.parametrize("form", [None, Int8(128)], ids=str)
def test_what_takes_most_of_a_token_comes_first_and_then_the_choice_of_its_provider(form, file):
    weights = QuantMatmul(torch.float16, 2048, 2048, Int8(128), bias=False)
    layers = weights, PagedAttention(torch.float16, 1, 1, 16, 16), LoraLinear(torch.float16, 16, (32, 32), rank=4)
    steps = Tuner((*MODEL, *layers, *fused(2048, form)), file).steps()
    parts = [name for name, _ in itertools.groupby(step.table or step.key for step in steps)]
    assert {*parts[:2]} == {"quant:gemv", "quant:blocks:16"}
    parts[3:] = [name for name in parts[3:] if not name.startswith("fused")]
    assert parts[2:5] == ["quant.int8 providers", "paged_attention.decode", "paged_attention.decode providers"]
    assert max(map(parts.index, ("lora.linear:rows", "lora.linear providers"))) < parts.index("activation")


def test_the_choice_of_a_provider_does_not_wait_for_a_value_that_changes_only_a_small_product(file):
    products = (QuantMatmul(torch.float16, size, 4096, Int8(128), bias=False) for size in (2048, 32768))
    with device.assume(device.current()):  # with a real card's tiles, and not the interpreter's wider ones
        steps = Tuner((SIZES, *products), file).steps()
    race = steps.index(Step(ops.declared()["quant.int8"]))
    assert {"quant:gemv", "quant:blocks:16"} == {step.table for step in steps[:race]}
    assert steps[race + 1].name == "FILL" and steps[race + 1].table == "quant:blocks:16"


def test_the_choice_of_onednn_is_left_to_the_server_s_start(file):
    steps = Tuner((SIZES, QuantMatmul(torch.float16, 2048, 2048, Int4(128), bias=False)), file).steps()
    assert steps and Step(ops.declared()["quant.int4"]) not in steps


@pytest.mark.parametrize("model", ops.examples())
def test_a_token_s_cases_are_among_those_that_are_timed(model):
    for op in ops.declared().values():
        token, timed = (cases(ops.examples()[model]) for cases in (op.decoding_cases, op.timed_cases))
        assert {case.name for case in token} <= {case.name for case in timed}


ADAPTED = (SIZES, LoraLinear(torch.float32, 16, (32, 32), rank=4))
OVERLAP = Step(ops.declared()["lora.linear"], "lora.linear:rows", "overlap", True)


def second_stream(gain):
    """A clock under which the base product takes 100 and LoRA 10 more, less the gain of a second stream."""
    return lambda calls, graph: 100 + ("routing" in calls[0].keywords) * (10 - gain * plans.limits().overlap)


@pytest.fixture
def one_stream(file):
    tuned.save(file, tuned.Tuning({OVERLAP.table: {"overlap": False}}))
    return file


@pytest.mark.parametrize("gain", [0, 1])
def test_the_second_stream_is_judged_by_the_cost_of_lora_alone(gain, one_stream):
    tuner = Tuner(ADAPTED, one_stream, second_stream(gain))
    assert tuner.steps()[-1] == OVERLAP
    assert ("kept" in tuner.take(OVERLAP)) == bool(gain)
    assert tuned.read(one_stream).tiles == {OVERLAP.table: {"overlap": bool(gain)}}


def test_a_second_stream_that_a_graph_does_not_record_is_dropped(one_stream, monkeypatch):
    monkeypatch.setattr(dispatch, "_on_two_streams", lambda shrink, base: base())
    assert Tuner(ADAPTED, one_stream, second_stream(1)).take(OVERLAP).startswith("dropped: Mismatch")


def test_an_interruption_loses_nothing_and_a_crash_is_not_repeated(file):
    def interrupt(calls, graph):
        assert SMALLER not in Tuner(MODEL, file).steps()  # as a run after a crash here would find it
        raise KeyboardInterrupt

    Tuner(MODEL, file, programs).take(LARGER)
    with pytest.raises(KeyboardInterrupt):
        Tuner(MODEL, file, interrupt).take(SMALLER)
    again = Tuner(MODEL, file)
    assert again.tuning.tiles == {"activation": {"ELEMENTS": 4096}}
    assert SMALLER in again.steps() and LARGER not in again.steps()


def test_a_candidate_that_spoils_the_device_ends_the_run(file, monkeypatch):
    monkeypatch.setattr(device, "touch", lambda: 1 / 0)
    with pytest.raises(OSError, match="The device failed under activation ELEMENTS=512"):
        Tuner(MODEL, file, lambda calls, graph: 1 / 0).take(SMALLER)
    assert tuned.read(file).tried == [SMALLER.key]


@pytest.mark.parametrize("op", ops.declared().values(), ids=lambda op: op.name)
def test_what_is_timed_is_laid_out_as_what_is_checked(op):
    def layout(make):
        given = {name: value() if name == "base" else value for name, value in op.edge_cases[0].build(make).items()}
        leaves, _ = tree_flatten_with_path(given)
        return {path: (x.shape, x.stride(), x.dtype) for path, x in leaves if isinstance(x, torch.Tensor)}

    assert layout(inputs.OnDevice("cpu", op.edge_cases[0].dtype)) == layout(Maker("cpu", op.edge_cases[0].dtype)) != {}


FORMAT_1 = {"format": 1, "tiles": {"rope": {"ELEMENTS": 256}}, "providers": {"kv_cache": "torch"}, "tried": []}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_1_opens_and_serves_any_model(encoding, file):
    file.parent.mkdir(parents=True)
    tuned.path(None).write_text(json.dumps(FORMAT_1), encoding=encoding)
    tuned.apply(MODEL)
    assert (tiles.adopted(), providers.choice("kv_cache").provider) == (FORMAT_1["tiles"], "torch")


def test_a_file_with_the_tiles_of_a_kernel_that_is_gone_opens_whole(file):
    saved = {"gdn.buffered:flush": {"ROWS": 8, "UNROLL": 4}, "gdn.step:buffered": {"ROWS": 64, "STRIPS": 2}}
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(FORMAT_1 | {"tiles": saved}))
    assert tuned.read(file).tiles == saved
    tuned.apply(MODEL)
    assert tiles.TABLES["gdn.step:buffered"].pick()["ROWS"] == 64


@pytest.mark.parametrize(
    "content",
    ["", "[]", *(json.dumps(FORMAT_1 | bad) for bad in ({"format": 2}, {"tiles": {"rope": {"ELEMENTS": 3}}}))],
)
def test_a_damaged_file_costs_a_warning_and_is_left_as_it_is(content, file, caplog):
    file.parent.mkdir(parents=True)
    file.write_text(content)
    tuned.apply(MODEL)
    assert str(file) in caplog.text and tiles.adopted() == {}
    with pytest.raises(ValueError, match="Delete it"):
        Tuner(MODEL, file)
    assert file.read_text() == content


def test_each_weight_format_has_its_own_file_and_takes_the_unquantised_one_until_then(file):
    packed, other = (dataclasses.replace(SIZES, quantisation=name) for name in ("gptq-4", "gptq-8"))
    for outline, elements in (SIZES, 256), (packed, 512):
        tuned.save(tuned.path(outline), tuned.Tuning({"rope": {"ELEMENTS": elements}}))
    for outline, elements in (SIZES, 256), (packed, 512), (other, 256):
        tuned.apply((outline,))
        assert tiles.adopted() == {"rope": {"ELEMENTS": elements}}


@pytest.mark.simulator
@pytest.mark.parametrize("command", ["tune", "bench"])
def test_nothing_is_timed_on_the_simulator(command, capsys):
    assert main([command]) == 1
    assert "times would say nothing" in capsys.readouterr().err
