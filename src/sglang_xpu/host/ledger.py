"""Every seam, checked before any is applied.

SGLang logs a plugin's errors and goes on, which would serve a half-hooked engine. So `apply` only records what
failed, and `require`, which the platform calls from where SGLang lets errors through, stops the launch.
"""

import functools
import importlib
from dataclasses import dataclass, field
from types import ModuleType

import sglang
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_xpu import discovery
from sglang_xpu.host import SUPPORTED_SGLANG, features
from sglang_xpu.host.seam import Seam


@dataclass
class Ledger:
    features: list[ModuleType] = field(default_factory=list)
    seams: list[Seam] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # by seam's target, or by feature if that won't import
    applied: list[Seam] | None = None


@functools.cache
def read() -> Ledger:
    """The ledger of the engine that serves language models."""
    return survey(features.__name__)


def survey(package: str) -> Ledger:
    """Imports a package's features and checks their seams. It changes nothing in SGLang."""
    ledger = Ledger()
    for name in discovery.submodules(package):
        try:
            ledger.features.append(importlib.import_module(name))
        except Exception as error:
            ledger.problems[name] = f"it cannot be imported ({type(error).__name__}: {error})"
    ledger.seams = [seam for feature in ledger.features for seam in getattr(feature, "SEAMS", ())]
    ledger.problems |= {seam.target: problem for seam in ledger.seams if (problem := seam.problem())}
    return ledger


def apply(ledger: Ledger | None = None, registry: type[HookRegistry] = HookRegistry) -> None:
    ledger = ledger or read()
    if ledger.problems:
        return
    from sglang_xpu.host import own_code

    own_code.offer()
    ledger.applied = [seam for seam in ledger.seams if not (seam.family and own_code.keeps(seam.family))]
    for seam in ledger.applied:
        if seam.hook is None:
            continue
        try:
            if seam.kind == "register":
                seam.hook(seam.resolve())
            else:
                registry.register(seam.target, seam.hook, HookType(seam.kind))
        except Exception as error:
            ledger.problems[seam.target] = f"it refused us ({type(error).__name__}: {error})"


def require() -> Ledger:
    """The ledger, if every seam is in place."""
    load_plugins()  # a script may resolve its arguments before SGLang has done this
    return in_place(read(), HookRegistry)


def in_place(ledger: Ledger, registry: type[HookRegistry]) -> Ledger:
    problems = dict(ledger.problems)
    if not problems:
        from sglang_xpu import providers

        providers.check_settings()
        if ledger.applied is None:
            problems["sglang.srt.plugins"] = "SGLang did not run our entry point to its end; its log has the cause"
        hooks = [seam for seam in ledger.applied or () if seam.kind not in ("register", "rely")]
        problems |= {seam.target: "SGLang did not apply it" for seam in hooks if seam.target not in registry._patched}
    if problems:
        listed = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
        raise RuntimeError(
            f"sglang-xpu cannot hook into SGLang {sglang.__version__}:{listed}\n"
            f"The supported version is {SUPPORTED_SGLANG}, and `sglang-xpu setup` installs it. "
            "SGLANG_XPU_DISABLE=1 runs SGLang without the plugin."
        )
    return ledger
