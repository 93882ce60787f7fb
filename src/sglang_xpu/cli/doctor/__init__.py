"""Check this machine and install, and say how to fix what is wrong.

It exits with status 1 if serving would fail. It works where torch, Triton or SGLang is missing or broken.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from sglang_xpu.cli.doctor.examination import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    print("Examining. Importing torch and SGLang can take a minute.", file=sys.stderr)
    report = examine()
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _lines(report: dict[str, Any]) -> Iterator[str]:
    facts = {name: found or "not installed" for name, found in report["versions"].items()}
    facts["Intel GPUs"] = ", ".join(report["pci"]) or "none on the PCI bus"
    for index, gpu in enumerate(report["devices"]):
        facts[f"{gpu['kind']}:{index}"] = f"{gpu['name']}, family {gpu['family']}, driver {gpu['driver']}"
    facts["active"] = f"{'yes' if report['active'] else 'no'}: {report['why']}"
    facts["test kernel"] = "right" if report["kernel_ran"] else "did not run"
    if report["sgl_kernel"]:
        facts["sgl_kernel"] = report["sgl_kernel"]
    yield from (f"{name:<12} {fact}" for name, fact in facts.items())

    yield "\nSeams" if report["seams"] else "\nSeams: not checked"
    for seam in report["seams"]:
        yield f"  {seam['state']:<8} {seam['target']}\n           {seam['problem'] or seam['reason']}"
    yield "\nOps" if report["ops"] else "\nOps: not checked"
    width = max((len(op["op"]) for op in report["ops"]), default=0)
    yield from (f"  {op['op']:<{width}}  {op['provider']:<7} {op['why']}" for op in report["ops"])

    for finding in sorted(report["findings"], key=lambda finding: finding["fatal"]):
        fix = finding["fix"].replace("\n", "\n       ")
        yield f"\n{'PROBLEM' if finding['fatal'] else 'Warning'} ({finding['name']}): {finding['cause']}\n  Fix: {fix}"
    yield "\nReady to serve." if report["ok"] else "\nServing would fail."
