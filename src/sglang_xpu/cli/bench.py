"""Time each op beside SGLang's kernel, torch and this GPU's limits; or, with --serve, LoRA in the real engine.

Progress goes to standard error, and the report to standard output.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from sglang_xpu import device, host
from sglang_xpu.bench import kernels, serving, tables, timing
from sglang_xpu.cli import Stop, _measuring, _packages
from sglang_xpu.ops.models import MODELS, Model
from sglang_xpu.providers import tuned

FORMAT = 1
SERVED_LAYERS = 16  # of the 8B model's 32, so that it fits a 12 GB card


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _measuring.add_model_arguments(parser)
    parser.add_argument(
        "--serve", action="store_true", help=f"serve {SERVED_LAYERS} random layers of the model's sizes"
    )
    parser.add_argument("--graphs", action="store_true", help="measure in graphs too, not only eagerly")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    _measuring.require_gpu()
    if why := host.why_inactive():
        raise Stop(f"The plugin is off: {why}.")
    model, limits = _measuring.model(args), timing.limits()
    device.module().empty_cache()
    tuned.apply(model)
    models = [model] if args.model else [model, *MODELS]
    rows: list[dict[str, Any]] = []
    try:
        with _output_to_stderr():
            for row in _serve(model, args.graphs) if args.serve else kernels.measure(models, limits, args.graphs):
                rows.append(dataclasses.asdict(row))
                print(*(value for value in rows[-1].values() if isinstance(value, str)), file=sys.stderr)
    except RuntimeError as error:
        raise Stop(f"{error}\nThe report ends there.") from None
    finally:
        print(_report(args, model, limits, rows))
    return 0


def _report(args: argparse.Namespace, model: Model, limits: timing.Limits, rows: list[dict[str, Any]]) -> str:
    gpu, versions = device.current(), _packages.versions()
    if args.json:
        head = {"format": FORMAT, "versions": versions, "device": dataclasses.asdict(gpu), "model": model.name}
        return json.dumps(head | dataclasses.asdict(limits) | {"serving" if args.serve else "ops": rows}, indent=1)
    installed = ", ".join(f"{name} {found}" for name, found in versions.items() if found)
    speeds = (
        f"Copies {limits.bytes_per_second / 1e9:.0f} GB/s, multiplies {limits.flops_per_second / 1e12:.0f} TFLOP/s."
    )
    unit = f"Microseconds, eager{' / graph' * args.graphs}:"
    body = tables.serving(rows) if args.serve else f"{unit}\n\n{tables.kernels(rows)}"
    return f"{gpu.name}, driver {gpu.driver}; {installed}\n{speeds}\n\n{body}"


def _serve(model: Model, graphs: bool) -> Iterator[Any]:
    from sglang_xpu.host import stand_in

    stand_in.install()
    backends = [tables.NO_LORA, "xpu", "triton", "csgmv", *["intel_xpu"] * (not stand_in.installed())]
    setups = [serving.Setup(backend, mode) for mode in ["eager", *["graph"] * graphs] for backend in backends]
    workloads = [dataclasses.replace(each, ranks=(model.lora_rank,) * 4) for each in serving.WORKLOADS]
    yield from serving.measure(model, SERVED_LAYERS, setups, workloads)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """SGLang's processes print too, and would spoil the report."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
