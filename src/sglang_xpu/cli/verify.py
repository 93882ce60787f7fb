"""Compare every op, SGLang's attention kernels, graphs under load and collectives with a reference on this GPU.

Progress goes to standard error. The report, on standard output, can be pasted into a bug report. It exits with
status 1 if a case is wrong, crashes, hangs or cannot be run.
"""

import argparse
import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

from sglang_xpu import device, ops, settings
from sglang_xpu.cli import Stop, _collective, _packages, require_settings
from sglang_xpu.integration.features.attention import sglang_ops
from sglang_xpu.ops.core.op import family_of
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers.selfcheck import replay
from sglang_xpu.providers.selfcheck.checker import Checker
from sglang_xpu.providers.selfcheck.trial import Outcome, Suite, Trial, offered

FORMAT = 1
ATTENTION = sglang_ops.FAMILY

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help=f"only these ops or op families, such as lora or {ATTENTION}"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    require_settings()
    non_ops = {ATTENTION, replay.NAME, _collective.NAME}
    known = sorted({*non_ops, *(name for op in ops.declared().values() for name in (op.name, op.family))})
    if unknown := [name for name in args.ops if name not in known]:
        raise Stop(f"There is no op {unknown[0]!r}. There are: {', '.join(known)}.")
    if not device.present():
        raise Stop(
            f"torch sees no {settings.device_kind().upper()} device, and `sglang-xpu doctor` says why. "
            "Without a GPU, run `sglang-xpu simulate sglang-xpu verify`."
        )
    gpus = device.module().device_count()
    if _collective.NAME in args.ops and gpus < 2:
        raise Stop("A collective needs two GPUs, and torch sees one.")
    models = {} if device.interpreted() else ops.examples()  # the layer specs of some real models, by name
    specs = tuple(spec for layers in models.values() for spec in layers)
    wanted = set(args.ops or known)
    rows: list[Row] = []
    if wanted - non_ops:
        rows += _run("ops", functools.partial(offered, specs, edges=True), wanted, () if args.ops else specs)
    if ATTENTION in wanted:
        layers = tuple(sglang_ops.EXAMPLES[model] for model in models if model in sglang_ops.EXAMPLES)
        rows += _run(ATTENTION, functools.partial(sglang_ops.suite, layers, edges=True))
    if replay.NAME in wanted:
        all_triton = dict.fromkeys(replay.CALLED, "triton")
        rows += _run(replay.NAME, functools.partial(replay.suite, all_triton, replay.under_load))
    if _collective.NAME in wanted and gpus > 1:
        rows.append(_run_collectives(gpus))
    report = {
        "format": FORMAT,
        "ok": not any(row["failure"] for row in rows),
        "versions": _packages.versions(),
        "device": device.current().as_json(),
        "models": list(models),
        "cases": rows,
    }
    if args.json:
        args.print_json(json.dumps(report, indent=2))
    else:
        print(*_lines(report), sep="\n")
    return 0 if report["ok"] else 1


def _run(name: str, suite: Suite, wanted: set[str] | None = None, ahead: Specs = ()) -> Iterator[Row]:
    """Runs a suite's trials, or only those of the `wanted` ops and op families.

    The kernels of the layers in `ahead` are compiled on spare cores meanwhile.
    """
    print(f"Loading {name}...", file=sys.stderr)
    with contextlib.closing(Checker(suite, ahead)) as checker:
        trials = [trial for trial in checker.trials() if wanted is None or wanted & {trial.op, family_of(trial.op)}]
        if checker.unable:
            yield _row(Trial(name, "-", "every case"), Outcome(checker.unable))
        for count, trial in enumerate(trials, 1):
            print(
                f"[{count}/{len(trials)}] {trial.op} {trial.provider} {trial.case}",
                end=" ",
                file=sys.stderr,
                flush=True,
            )
            outcome = checker.check(trial)
            print("FAILED" if outcome.failure else "ok", file=sys.stderr)
            yield _row(trial, outcome)


def _run_collectives(gpus: int) -> Row:
    trial = Trial(_collective.NAME, _collective.BACKENDS[settings.device_kind()], f"gpus={gpus}")
    print(f"[1/1] {trial.op} {trial.provider} {trial.case}", end=" ", file=sys.stderr, flush=True)
    failure = _collective.failure(gpus)
    print("FAILED" if failure else "ok", file=sys.stderr)
    return _row(trial, Outcome(failure) if failure else Outcome(error=0.0))  # a pass is always exact


def _row(trial: Trial, outcome: Outcome) -> Row:
    return dict(op=trial.op, provider=trial.provider, case=trial.case, error=outcome.error, failure=outcome.failure)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    gpu, rows = report["device"], report["cases"]
    yield f"{gpu['name']}, GPU family {gpu['family']}, driver {gpu['driver']}"
    yield ", ".join(f"{name} {found or 'not installed'}" for name, found in report["versions"].items())
    shapes = f" and the shapes of {', '.join(report['models'])}" if report["models"] else " only: Triton is interpreted"
    yield f"Edge cases{shapes}.\n"
    width = max(len(row["op"]) for row in rows)
    yield f"{'op':<{width}}  provider  passed  worst error / tolerance"
    for (op, provider), group in itertools.groupby(rows, lambda row: (row["op"], row["provider"])):
        errors = [row["error"] for row in group]
        passed = [error for error in errors if error is not None]
        worst = f"{max(passed):.2f}" if len(passed) == len(errors) else "FAILED"
        yield f"{op:<{width}}  {provider:<8}  {f'{len(passed)}/{len(errors)}':>6}  {worst}"
    failed = [row for row in rows if row["failure"]]
    yield from (f"\nFAILED {row['op']} ({row['provider']}) [{row['case']}]\n  {row['failure']}" for row in failed)
    yield f"\n{len(rows) - len(failed)} passed, {len(failed)} failed"
