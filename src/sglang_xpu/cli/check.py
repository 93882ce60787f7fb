"""Say whether a model fits this card, and whether it would be served correctly, without its weights.

The command serves a miniature of the model, with small layers and random weights, through the real engine, and compares
its answers with transformers. Any flag that is not listed here goes to the server. Without a card it uses the
simulator. Progress goes to standard error. The exit status is 1 if serving would be refused, fail or be wrong.
"""

import argparse
import json
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from sglang_xpu import configuration, settings, simulator
from sglang_xpu.check import files
from sglang_xpu.check.findings import ORDER, Finding
from sglang_xpu.cli import Stop, _packages, require_settings

FORMAT = 1
LABELS = {"right": "ok", "unchecked": "not checked", "refused": "REFUSED", "fails": "FAILS", "wrong": "WRONG"}
SIMULATED = "The simulator runs our ops in plain torch. On a card, they are our kernels, which the self-check tries."


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--card", type=str.lower, choices=simulator.CARDS, help="check for this card, on the simulator")
    parser.add_argument("--weights", action="store_true", help="also download and compare the real weights")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_options(parser)
    parser.add_argument("model", metavar="MODEL", help="a folder, a GGUF file, or a name on the Hub or in Ollama")
    parser.add_argument("flags", nargs=argparse.REMAINDER, metavar="FLAG", help="as for sglang.launch_server")


def _simulate_if_needed(args: argparse.Namespace, flags: list[str]) -> None:
    """Restarts this command on the simulator, if there is no GPU or --card names one."""
    from sglang_xpu import device

    if settings.disabled():
        raise Stop("SGLANG_XPU_DISABLE is set, and only a server with the plugin can be checked.")
    if args.card or not device.present():
        print(simulator.NOTICE, file=sys.stderr, flush=True)
        flags = [*flags, *(f"--{name}" for name in ("weights", "json") if getattr(args, name))]
        environment = simulator.environment(os.environ, args.card) | {"SGLANG_XPU_DEVICE": "xpu"}
        os.execve(sys.executable, [sys.executable, "-P", "-m", "sglang_xpu", "check", args.model, *flags], environment)


def run(args: argparse.Namespace) -> int:
    began, own_options = time.monotonic(), argparse.ArgumentParser("sglang-xpu check", allow_abbrev=False)
    _add_options(own_options)
    args, flags = own_options.parse_known_args(args.flags, args)
    require_settings()
    args.model = os.path.expanduser(args.model)
    try:  # a bad folder is reported before SGLang's slow import. A model on the Hub needs --revision parsed first.
        fields = {} if configuration.is_hub_name(args.model) else files.config(args.model)
    except files.Unreadable as error:
        raise Stop(str(error)) from None
    _simulate_if_needed(args, flags)

    def say(step: str) -> None:
        print(f"[{time.monotonic() - began:3.0f} s] {step}...", file=sys.stderr, flush=True)

    from sglang_xpu import device
    from sglang_xpu.check import process

    say("Importing SGLang and transformers")
    process.preload()
    import transformers

    from sglang_xpu.check.examination import Examination

    transformers.logging.set_verbosity_error()  # transformers' warnings are about the reference, not about serving
    with tempfile.TemporaryDirectory(prefix="sglang-xpu-check-") as scratch:
        examination = Examination(args.model, flags, Path(scratch), say)
        found = list(examination.run(args.weights))
    found += [Finding("kernels", "unchecked", SIMULATED)] if device.interpreted() else []
    found.sort(key=lambda each: each.status == "unchecked")
    worst = max((each.status for each in found), key=ORDER.index)
    architecture = (examination.fields or fields).get("architectures", [None])[0]
    report = {
        "format": FORMAT,
        "ok": not any(each.bad for each in found),
        "model": args.model,
        "architecture": architecture,
        "versions": _packages.versions(),
        "device": device.current().as_json(),
        "memory": examination.facts.get("memory"),
        "findings": [each._asdict() for each in found],
    }
    if args.json:
        args.print_json(json.dumps(report, indent=2))
    else:
        kind = f" is a {architecture!r}" if architecture else ""
        print(f"{args.model!r}{kind}. On {device.current().name}:\n")
        print(*map(_lines, found), f"\n{_verdict(worst, found)}", sep="\n")
    return 0 if report["ok"] else 1


def _lines(finding: Finding) -> str:
    start = f"{finding.subject:<9} {LABELS[finding.status]:<12} "
    detail = "".join(letter if letter.isprintable() else " " for letter in finding.detail)
    return textwrap.fill(detail, 120, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False)


def _verdict(worst: str, found: list[Finding]) -> str:
    if worst != "right":
        return f"With these flags, serving would {'fail' if worst == 'fails' else f'be {worst}'}."
    if any(each.subject == "text" and each.status == "right" for each in found):
        return "It fits, and all that was checked is right."
    return "It fits, but its answers could not be checked."
