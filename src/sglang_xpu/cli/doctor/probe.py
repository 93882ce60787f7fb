"""The part of `doctor` that imports torch, Triton and SGLang, in a process that may die of it.

usage: python -m sglang_xpu.cli.doctor.probe FILE STAGE...

Each stage adds a line of JSON to FILE as it ends, so what was learnt before a crash is kept.
"""

import json
import sys
import traceback
from typing import Any


def devices() -> dict[str, Any]:
    from sglang_xpu import device, integration

    found = []
    for index in range(device.module().device_count() if device.present() else 0):
        device.module().set_device(index)
        found.append(device.current().as_json())
    return {"devices": found, "inactive": integration.why_inactive()}


def kernel() -> dict[str, Any]:
    from sglang_xpu import ops, settings
    from sglang_xpu.ops.core.compare import compare

    op = ops.declared()["norm.rms"]
    compare(op, op.edges[0], op.triton, settings.device_kind())
    return {}


def sglang() -> dict[str, Any]:
    from sglang_xpu.integration.core import diagnosis

    return {"seams": diagnosis.seams(), "sgl_kernel": diagnosis.sgl_kernel()}


def diffusion() -> dict[str, Any]:
    from sglang_xpu.integration.core import diagnosis

    return {"seams": diagnosis.diffusion_seams()}


def choices() -> dict[str, Any]:
    from sglang_xpu import ops, providers
    from sglang_xpu.providers.selfcheck.saved import Saved

    providers.check_settings()
    saved = Saved()
    failed = {trial: why for trial, why in saved.read().items() if why}
    for trial, why in failed.items():
        if trial.ordinary:  # the last chance that an implementation gets
            providers.reject(trial.op, trial.provider, f"failed the self-check on [{trial.case}]: {why}")
    chosen = {name: providers.choice(name) for name in ops.declared()}
    return {
        "ops": [
            {"op": name, "provider": choice.provider, "why": choice.why, "usual": choice.usual}
            for name, choice in chosen.items()
        ],
        "failed": sorted({f"{trial.op} ({trial.provider})" for trial in failed}),
        "file": str(saved.path),
    }


def main(path: str, *stages: str) -> None:
    for stage in stages:
        try:
            result = globals()[stage]()
        except Exception as error:
            result = {"error": traceback.format_exception_only(error)[-1].strip()[-600:]}
        with open(path, "a") as file:
            print(json.dumps({stage: result}), file=file)
        if stage == "devices" and (result.get("error") or result["inactive"]):
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
