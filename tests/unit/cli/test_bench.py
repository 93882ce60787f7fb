"""`bench`'s options and report, with made-up times. The simulator cannot time anything."""

import dataclasses
import json
import re
import time

import pytest

from sglang_xpu import device, ops
from sglang_xpu.bench import kernels, modelled, serving, tables, tokens
from sglang_xpu.bench.limits import Limits
from sglang_xpu.cli import _measuring, bench, main
from sglang_xpu.ops.core import tiles


@pytest.fixture
def measured(monkeypatch, capfd):
    done = []

    def compare(op, case, *_):
        done.append(case)
        return kernels.Row(op.name, case, floor=1.0)

    def run(*flags):
        assert main(["bench", "--json", *flags]) == 0
        output, progress = capfd.readouterr()
        return [(row["op"], row["case"]) for row in json.loads(output)["ops"]], "Out of time" in progress

    monkeypatch.setattr(time, "monotonic", lambda: len(done))
    monkeypatch.setattr(kernels, "compare", compare)
    monkeypatch.setattr(kernels.inputs, "copies", lambda op, case: [])
    monkeypatch.setattr(_measuring, "require_gpu", lambda: None)
    monkeypatch.setattr(_measuring, "specs", lambda args: ())
    monkeypatch.setattr(bench, "measure_limits", lambda: Limits(1, 1))
    return run


def test_a_short_run_reaches_every_op_before_it_repeats_one(measured):
    everything, cut = measured()
    names = list(dict.fromkeys(op for op, _ in everything))
    assert not cut and len(everything) > len(names) > len(ops.declared()) / 2
    short, cut = measured("--minutes", str((len(names) - 0.5) / 60))
    assert cut and [op for op, _ in short] == names
    long, cut = measured("--minutes", "1000")
    assert not cut and sorted(long) == sorted(everything)


def test_the_engine_is_not_measured_against_the_clock(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--serve", "--minutes", "1"])
    assert "not allowed with" in capsys.readouterr().err


def test_an_engine_that_stops_ends_the_table_of_tokens_and_loses_no_row(measured, monkeypatch, capfd):
    def measure(setups, limits):
        assert [(each.flags["quantization"], each.adapters) for each in setups] == [("int4", 0), ("int4", 4)]
        yield tokens.Row(setups[0].label, 0, 8, 1024, 90.0, 4.0, 3.9, 4.2, floor_ms=1.0)
        raise RuntimeError("The engine stopped.")

    served = serving.Row("none", "eager", "A", 9.0, 5.0, {"prefill_ms": 0.1, "token_ms": 0.02})
    monkeypatch.setattr(bench, "_time_lora_backends", lambda args, specs: [served])
    monkeypatch.setattr(tokens, "measure", measure)
    assert main(["bench", "--serve", "--json"]) == 0
    output, progress = capfd.readouterr()
    assert [len(json.loads(output)[table]) for table in ("serving", "tokens")] == [1, 1] and "ends there" in progress
    assert main(["bench", "--serve"]) == 0
    assert re.search(r"\| 2,000 .*\| 25% ", capfd.readouterr().out)


def card(name, cores):
    return device.assume(dataclasses.replace(device.FAMILIES["bmg"], name=f"Intel(R) Arc(TM) {name}", cores=cores))


def report(capfd, *flags):
    assert main(["bench", *flags]) == 0
    return capfd.readouterr().out


@pytest.mark.parametrize(("name", "cores", "key"), [("B580 Graphics", 20, "B580"), ("Pro B70 Graphics", 32, "B70")])
def test_a_modelled_card_gets_its_own_modelled_times_with_a_label(measured, capfd, name, cores, key):
    shipped = {(row["op"], row["case"]): row["times"][key] for row in json.loads(modelled.FILE.read_bytes())["cases"]}
    with card(name, cores):
        rows, text = json.loads(report(capfd, "--json"))["ops"], report(capfd)
    shown = {(row["op"], row["case"]): list(row["modelled"].values()) for row in rows if row["modelled"]}
    assert shown and shown.items() <= shipped.items()
    floor, likely = next(iter(shown.values()))
    assert "| ours, modelled " in text and f"| {floor:.1f} to {likely:.1f} " in text and "were not measured" in text


@pytest.mark.parametrize(("name", "cores"), [("Pro B60 Graphics", 20), ("B570 Graphics", 18), ("Pro B70 Graphics", 16)])
def test_another_card_gets_no_modelled_times(measured, capfd, name, cores):
    with card(name, cores):
        assert "modelled" not in report(capfd)


def test_tuned_tiles_get_no_modelled_times(measured, capfd):
    with card("B580 Graphics", 20), tiles.trying({"activation": {"num_warps": 2}}):
        assert "modelled" not in report(capfd)


def test_a_stored_row_without_modelled_times_still_prints():
    row = {"op": "rope", "case": "short", "floor": 1.0, "eager": {"ours": 4.0}, "graph": {}, "failed": {}}
    assert "| rope | short | 4.0 " in tables.kernels([row])
