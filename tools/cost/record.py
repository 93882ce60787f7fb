"""Models every published figure again, and rewrites the results, the figures that `bench` shows, and the manual."""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from sglang_xpu import ops
from sglang_xpu.bench import modelled
from tools import performance
from tools.cost import calibration, calls, tokens, workloads
from tools.cost.calls import Cost, Times
from tools.cost.hardware import CARDS, Card
from tools.cost.suites import SUITES
from tools.intel import compiler, source, toolchain
from tools.intel.launches import Launch

RESULTS = performance.results.FOLDER / "modelled.json"
COMMAND = "python -m tools.cost.record"

# The path of the sampler's kernels depends on the values of the logits, and the model's large operands are zeros.
NOT_MODELLED = ("sampling",)
_NOT_RULES = ("__init__", "__main__", "gate", "report")  # No figure depends on these modules.

Job = tuple[str, Card]  # a workload's name, and a card


def _bench_workloads() -> dict[str, tuple[str, str]]:
    """Returns the op and the case, as `bench` names them, of each workload that it shows."""
    return {
        f"bench.{op.name}.{index}": (op.name, case.name)
        for op in ops.declared().values()
        if op.family not in NOT_MODELLED
        for index, case in enumerate(workloads.bench_cases(op))
    }


def _jobs() -> list[Job]:
    names = [*(name for suite in SUITES.values() for name in suite.workloads), *_bench_workloads()]
    jobs = [(name, card) for card in CARDS.values() for name in names]
    jobs += [(name, card) for step, cards in tokens.MODELS.values() for card in cards for name in step.calls]
    return list(dict.fromkeys(jobs))


def fingerprint() -> str:
    """Returns a hash of all that decides the figures. It compiles nothing, and ignores comments and docstrings."""
    rules = [path for path in Path(__file__).parent.glob("*.py") if path.stem not in _NOT_RULES]
    found = hashlib.sha256(repr((source.digest(rules), compiler.worker_digest(), toolchain.RECORDED)).encode())
    for name, card in _jobs():
        workload = workloads.named(name)
        kernels, work = calls.plan(workload, card)
        found.update(repr((workload.case.name, work, *map(_described, kernels))).encode())
    return found.hexdigest()


def _described(kernel: Launch | calls.TorchKernel) -> Any:
    if isinstance(kernel, calls.TorchKernel):
        return kernel
    arguments = [getattr(value, "shape", value) for _, value in kernel.arguments]
    return kernel.variant.job, kernel.grid, arguments


def _cost(job: Job) -> Cost:
    name, card = job
    try:
        return calls.cost(workloads.named(name), card)
    except Exception as error:
        raise RuntimeError(f"{name} cannot be modelled on a {card.name}: {error}") from error


def _rounded(time: float) -> float:
    return float(f"{time:.4g}")


def _row(times: Times | calibration.Comparison, **labels: Any) -> dict[str, Any]:
    fields = times._asdict().items()
    return labels | {name: _rounded(value) if isinstance(value, float) else value for name, value in fields}


def _results(costs: dict[Job, Cost]) -> dict[str, list[dict[str, Any]]]:
    def token(model: str, card: Card) -> dict[str, Any]:
        step = tokens.MODELS[model][0]
        times = {name: costs[name, card].times for name in step.calls}
        return _row(tokens.total(step, times, card), model=model, card=card.name)

    return {
        "workloads": [
            _row(suite.judged(costs[name, card]).times, suite=suite.title, workload=name, card=card.name)
            for suite in SUITES.values()
            for name in suite.workloads
            for card in CARDS.values()
        ],
        "tokens": [token(model, card) for model, (_, cards) in tokens.MODELS.items() for card in cards],
        "calibration": [_row(calibration.compare(timing)) for timing in calibration.PUBLISHED],
    }


def _shipped(costs: dict[Job, Cost]) -> dict[str, list[dict[str, Any]]]:
    def times(name: str) -> dict[str, list[float]]:
        own = {card.name: costs[name, card] for card in CARDS.values()}
        return {card: [_rounded(cost.floor), _rounded(cost.likely)] for card, cost in own.items()}

    return {
        "cards": [{"name": card.name, "cores": card.cores} for card in CARDS.values()],
        "cases": [{"op": op, "case": case, "times": times(name)} for name, (op, case) in _bench_workloads().items()],
    }


def _write(file: Path, made_from: str, tables: dict[str, list[dict[str, Any]]]) -> None:
    """Writes JSON with a line for each row, so that a diff shows which figures moved."""
    parts = [f'"note": "Modelled microseconds, not measured. Written by {COMMAND}."', f'"fingerprint": "{made_from}"']
    parts += [f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for name, rows in tables.items()]
    file.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def _check() -> int:
    current = fingerprint()
    stale = [file for file in (RESULTS, modelled.FILE) if json.loads(file.read_bytes())["fingerprint"] != current]
    for file in stale:
        print(f"FAILED {file} was made from other kernels or rules. Run `{COMMAND}`.")
    if not stale:
        print("The modelled figures are those of these kernels.")
    return int(bool(stale))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--check", action="store_true", help="only check that the figures are not stale")
    if parser.parse_args(argv).check:
        return _check()

    print(f"Compiling with {toolchain.describe()}", flush=True)
    torch.set_num_threads(1)
    jobs, costs = _jobs(), {}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        made_from = pool.submit(fingerprint)
        for (name, card), cost in zip(jobs, pool.map(_cost, jobs), strict=True):
            costs[name, card] = cost
            print(f"{len(costs)} of {len(jobs)}: {name} on a {card.name}", flush=True)
    _write(RESULTS, made_from.result(), _results(costs))
    _write(modelled.FILE, made_from.result(), _shipped(costs))
    for path, content in performance.pages().items():
        path.write_text(content)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except toolchain.ToolchainError as error:
        sys.exit(str(error))
