"""The cost model notices planted slowness, samples fairly, and agrees with what has been published."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch

from sglang_xpu.ops.core.cases import Work
from tests.intel import planted_slowness as planted
from tools import xe2
from tools.cost import calibration, calls, hardware, operands, sampling, tokens
from tools.cost.__main__ import main
from tools.cost.calls import Times
from tools.cost.hardware import B70, B580

pytestmark = pytest.mark.simulator

COPY_WORK = Work(2 * 4 << 22)


def cost(call, *args, work=COPY_WORK, card=B580, **kwargs):
    return calls.cost_of(lambda: call(*args, **kwargs), work, card)


def test_the_cards_have_their_published_peaks():
    assert 1e6 / B580.matmul_time(1e12) == pytest.approx(233 / 2, rel=0.005)
    assert 1e6 / B70.matmul_time(1e12) == pytest.approx(367 / 2, rel=0.005)


@pytest.mark.parametrize("card", [B580, B70], ids=lambda card: card.name)
def test_a_plain_copy_is_at_the_limit(card):
    found = cost(planted.copy, card=card)
    assert found.limit == pytest.approx(COPY_WORK.bytes / card.gigabytes_per_second / 1e3)
    assert found.floor == pytest.approx(found.limit, rel=0.01)
    assert found.bottleneck == "memory"


@pytest.mark.parametrize(
    ("slowness", "bottleneck", "expected"),
    [
        # Each element that is read brings a whole line.
        ({"stride": 16}, "memory", B580.memory_time((64 + 4) << 22) / hardware.MEMORY_SHARE),
        # 160 engines each do 16 multiply-adds a cycle.
        ({"rounds": 400}, "arithmetic", B580.cycles_time((400 << 22) / 160 / 16)),
        # Each program waits for memory 1,024 times in a row.
        ({"programs": 4}, "latency", B580.cycles_time(1024 * hardware.LATENCY["memory"])),
    ],
)
def test_planted_slowness_costs_what_arithmetic_says(slowness, bottleneck, expected):
    found = cost(planted.copy, **slowness)
    assert found.bottleneck == bottleneck
    assert 3 * found.limit < 0.99 * expected < found.likely < 1.15 * expected


def test_an_operand_that_goes_through_shared_memory_shows():
    direct, gathered = (cost(planted.matmul, gathered).steps[0] for gathered in (False, True))
    (direct_loop,), (gathered_loop,) = direct.profile.hot_loops, gathered.profile.hot_loops
    assert direct_loop.trip.shared_messages == direct_loop.trip.barriers == 0
    assert gathered_loop.trip.shared_messages > 0 and gathered_loop.trip.barriers > 0
    assert gathered.bounds.likely["shared memory"] > 2 * direct.bounds.likely["messages"]
    assert direct.bounds.best["DPAS"] == pytest.approx(B580.matmul_time(2 * 16 * 10240 * 4096))


def _lengths(kind):
    tiles, heads = torch.meshgrid(torch.arange(64), torch.arange(32), indexing="ij")
    generator = torch.Generator().manual_seed(0)
    return {
        "causal": tiles + 1,
        "causal, on the fastest axis": (tiles + 1).T,
        "idle at the end": torch.where(tiles < 39, 64, 0),
        "idle at every fourth": torch.where(heads % 4 == 0, 0, 64),
        "ragged": torch.randint(65, tiles.shape, generator=generator) * (tiles < 50),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["causal", "causal, on the fastest axis", "idle at the end", "idle at every fourth", "ragged"]
)
def test_a_sample_stands_for_an_uneven_grid(kind):
    lengths = _lengths(kind).int().contiguous()
    profile = cost(planted.ragged_sums, lengths).steps[0].profile
    assert lengths.numel() > 2 * sampling.SURVEY.groups(profile.warps)
    assert profile.moved_bytes == pytest.approx(int(lengths.sum() + lengths.count_nonzero()) * 512, rel=0.03)


@pytest.mark.parametrize("sharers", [1, 4])
def test_a_line_that_neighbouring_groups_share_is_fetched_once(sharers):
    """The kernel reads only a part of its input, so the input's size is no cap."""
    profile = cost(planted.shared_reads, sharers).steps[0].profile
    assert profile.moved_bytes == pytest.approx(4096 * 512 / sharers + 4096 * 512, rel=0.01)


def test_the_longest_group_bounds_a_grid_that_is_mostly_idle():
    one, all_busy = torch.zeros(20, dtype=torch.int32), torch.full((20,), 64, dtype=torch.int32)
    one[7] = 64
    latencies = [cost(planted.ragged_sums, each, 1024).steps[0].bounds.likely["latency"] for each in (one, all_busy)]
    assert latencies[0] == pytest.approx(latencies[1], rel=0.01)


@pytest.mark.parametrize("tiles", [8, 48])
def test_a_launch_sees_the_indices_that_an_earlier_one_wrote(tiles):
    for _ in "counted", "cached":
        _, sums = cost(planted.sums_of_computed_lengths, tiles).steps
        assert sums.profile.moved_bytes == pytest.approx(1024 * (tiles + 1) * 512, rel=0.01)


def test_a_second_call_runs_nothing_in_the_interpreter(monkeypatch):
    first = cost(planted.copy)
    monkeypatch.delattr(xe2, "count")
    assert cost(planted.copy) == first


def test_the_kernels_of_torch_count_as_ideal_ones():
    def call():
        weight = planted.copy().view(4096, 1024).half()
        torch.mm(torch.empty(2048, 1024, dtype=torch.float16), weight.T)

    found = cost(call)
    assert [step.name for step in found.steps] == ["scaled_copy", "torch._to_copy", "torch.mm"]
    _, cast, matmul = (step.bounds for step in found.steps)
    assert cast.floor_time == pytest.approx(B580.memory_time(6 << 22))
    assert matmul.likely_time == pytest.approx(B580.matmul_time(2 * 2048 * 4096 * 1024) / hardware.DPAS_SHARE)
    assert found.floor == pytest.approx(found.limit + cast.floor_time + matmul.floor_time, rel=0.01)


def test_large_operands_are_blank_and_small_ones_are_real():
    with operands.LargeTensorsBlank():
        large, small = torch.randn(1 << 17, 1 << 14).add_(1).half(), torch.arange(6).flip(0) * 2
    assert operands.is_blank(large[5]) and not large[::4096].any() and large.dtype == torch.float16
    assert not operands.is_blank(small) and small.tolist() == [10, 8, 6, 4, 2, 0]


def test_a_spread_has_one_index_in_each_range_and_no_fixed_stride():
    picks = sampling.spread(4096, 64)
    assert (picks // 64).tolist() == list(range(64))
    assert picks.mean() == 4095 / 2
    assert np.bincount(picks % 64 // 16).tolist() == pytest.approx([16] * 4, abs=2)


@pytest.mark.parametrize("timing", calibration.PUBLISHED, ids=lambda timing: timing.title)
def test_no_published_time_beats_its_floor(timing):
    found = calibration.compare(timing)
    assert found.floor <= found.published
    assert 1 / 1.5 < found.published / found.likely < 2.5  # The manual promises no more than this.


def test_the_calibration_fails_for_a_time_that_beats_its_floor(monkeypatch, capsys):
    monkeypatch.setattr(calibration, "PUBLISHED", [dataclasses.replace(calibration.PUBLISHED[0], teraflops=300)])
    assert calibration.main([]) == 1
    assert "beats its floor" in capsys.readouterr().out


@pytest.mark.parametrize(("model", "active_weights"), [("Llama-3.1-8B", 7.5e9), ("Qwen3.5-27B", 25.6e9)])
def test_a_token_multiplies_by_all_of_a_model_s_weights(model, active_weights):
    """The figures are the published sizes, less the embedding and any vision tower."""
    step, _ = tokens.MODELS[model]
    shapes = {name: name.split(".")[2].split("x") for name in step.calls if name.startswith("dense")}
    weights = sum(step.calls[name] * int(outputs) * int(inputs) for name, (outputs, inputs) in shapes.items())
    assert weights == pytest.approx(active_weights, rel=0.005)


def test_only_the_likely_time_of_a_token_has_gaps():
    step = 3 * tokens.Part(Counter(["a", "a"]), small_launches=1)
    total = tokens.total(step, {"a": Times(10, 11, 12, "memory", launches=2)}, B580)
    assert total == Times(60, 66, 72 + 15 * hardware.LAUNCH_GAP, "memory", launches=15)


def test_the_command_prints_a_call_and_its_hot_loops(capsys):
    assert main(["dense.int4.4096x4096.1", "--card", "b70", "--verbose"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("B70. Modelled times")
    assert "limit 14.3," in printed  # 4,096 x 4,096 weights of 4 bits and their scales, at 608 GB/s
    assert "each trip: instructions" in printed and "| Dense matmul, 1 to 16 rows |" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dense.int3.64x64.1"], "'int3' is not one of int4"),
        (["decode.llama-8b.0x5"], "'0' is not a whole number"),
        (["nothing.*"], "no workload of a suite matches"),
        (["decode", "--tiles", '{"nothing": {}}'], "'nothing' is not one of"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert cause in capsys.readouterr().err
