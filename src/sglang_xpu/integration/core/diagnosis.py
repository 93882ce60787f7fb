"""What `doctor` asks of the installed SGLang."""

import importlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.plugins import load_plugins

from sglang_xpu.integration.core import feature, ledger, stand_in
from sglang_xpu.integration.core.unit import Unit


def seams() -> list[dict[str, Any]]:
    """Every seam of the language models' features. It goes as far as a server does before it reads its flags."""
    load_plugins()
    features = ledger.of_language_models()
    if features.units[0].sound:
        importlib.import_module("sglang.srt.entrypoints.http_server")
    features.confirm()
    return [record for unit in features.units for record in _records(unit)]


def diffusion_seams() -> list[dict[str, Any]]:
    from sglang_xpu.integration.diffusion import hooks

    features = hooks.apply()
    features.confirm()
    return [record for unit in features.units[1:] for record in _records(unit)]


def _records(unit: Unit) -> Iterator[dict[str, Any]]:
    """One for each seam, and one for each module that could not be imported."""
    by_all = unit.feature.wanted is feature.always and (unit.part is None or unit.part.wanted is feature.always)
    stops = "none" if unit.instead else "all" if by_all else "some"
    name = unit.name.removeprefix("sglang_xpu.integration.").replace("features.", "")
    shared: dict[str, Any] = {"feature": name, "stops": stops}  # which launches a problem stops
    for seam in unit.seams:
        problem = unit.problems.get(seam.target)
        state = "broken" if problem else "applied" if unit.applied and seam in unit.needed else "unused"
        facts: dict[str, Any] = {"target": seam.target, "kind": seam.kind, "reason": seam.reason, "until": seam.until}
        yield shared | facts | {"state": state, "problem": problem}
    for module in sorted(unit.problems.keys() - {seam.target for seam in unit.seams}):
        facts = {"target": module, "kind": None, "reason": None, "until": None}
        yield shared | facts | {"state": "broken", "problem": unit.problems[module]}


def sgl_kernel() -> str:
    return stand_in.description()
