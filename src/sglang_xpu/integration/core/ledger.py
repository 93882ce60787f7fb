"""The ledger checks every feature's seams against the installed SGLang, and applies the features whose seams match.

SGLang logs a plugin's errors and goes on, which would leave an engine half hooked. So `apply` only records what
failed. `require` is called later, from a place where SGLang lets errors through, and stops a launch that needs a
broken feature.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_xpu import providers
from sglang_xpu.integration import LANGUAGE_MODELS, SUPPORTED_SGLANG
from sglang_xpu.integration.core import events, feature, sglang_provider, stand_in
from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.integration.core.seam import HOOKS, Seam
from sglang_xpu.integration.core.unit import Unit, units_of

logger = logging.getLogger("sglang_xpu")

SEAMS = (
    Seam(
        "sglang.srt.plugins.hook_registry.HookRegistry._patched",
        None,
        "rely",
        reason="Tells us which hooks SGLang has applied, since it only logs a failure.",
        until="SGLang raises when it cannot apply a hook.",
    ),
)


class Ledger:
    """The features in some packages, as units, with what is wrong with each. The first unit is the ledger's own."""

    def __init__(self, packages: tuple[str, ...], registry: type[HookRegistry] = HookRegistry) -> None:
        self.registry = registry
        core = Unit(__package__, feature.Feature("its hooks")).load([__name__])
        self.units = [core, *(unit for found in feature.catalogue(packages).items() for unit in units_of(*found))]
        self._ran = False

    def apply(self) -> None:
        """Registers the hooks of every unit that has no problem. SGLang applies them afterwards."""
        sglang_provider.offer()
        sound = [unit for unit in self.units if unit.sound]
        for unit in sound:
            unit.applied = True
        # Events come first, so that a hook around their target surrounds their subscribers too.
        for event, subscribers in self.subscribers().items():
            self.registry.register(event.target, event.hook(subscribers), HookType(event.kind))
        for unit in sound:
            for seam in unit.needed:
                if not isinstance(seam, events.Subscription):
                    self._apply(unit, seam)
        self._ran = True

    def subscribers(self) -> dict[events.Event, list[Callable[..., Any]]]:
        """Returns each event's subscribers in the applied units, in the order that `events` states."""
        found = defaultdict(list)
        for package in events.PACKAGE_ORDER:
            for unit in self.units:
                if unit.applied and unit.name.split(".")[-2] == package:
                    for seam in unit.needed:
                        if isinstance(seam, events.Subscription) and seam.hook:
                            found[seam.event].append(seam.hook)
        return found

    def _apply(self, unit: Unit, seam: Seam) -> None:
        try:
            if seam.kind in HOOKS:
                self.registry.register(seam.target, seam.hook, HookType(seam.kind))
            elif seam.hook:
                seam.hook(seam.resolve())
        except Exception as error:
            unit.problems[seam.target] = f"registering with it failed ({type(error).__name__}: {error})"

    def confirm(self) -> None:
        """Records a problem for each hook that we registered and SGLang failed to apply."""
        core = self.units[0]
        if not self._ran:
            core.problems["sglang.srt.plugins"] = "SGLang did not run our entry point to its end; its log has the cause"
        for unit in self.units:
            if unit.applied and core.sound:
                hooks = {seam.target for seam in unit.needed if seam.kind in HOOKS}
                unit.problems |= dict.fromkeys(hooks - self.registry._patched, "SGLang did not apply it")

    def require(self, launch: Launch, warn: bool = True) -> None:
        """Raises if this launch needs a broken feature. For one that has `if_missing`, at most logs a warning."""
        providers.check_settings()
        self.confirm()
        broken = [unit for unit in self.units if unit.problems and unit.wanted_by(launch)]
        if fatal := [unit for unit in broken if not unit.if_missing]:
            raise RuntimeError("\n".join([*(_refusal(unit, launch) for unit in fatal), *_remedies()]))
        for unit in broken if warn else ():
            cause = f"SGLang {sglang.__version__} has changed:{_problem_lines(unit)}"
            logger.warning("sglang-xpu: %s, because %s\n%s", unit.if_missing, cause, _INSTALL)

    def functions(self, name: str) -> list[Callable[..., Any]]:
        """Returns the functions of this name that the modules of the working features export."""
        return [function for unit in self.units if unit.sound for function in unit.functions(name)]


@functools.cache
def of_language_models() -> Ledger:
    """Returns this process's ledger for SGLang's language model runtime. The diffusion runtime has its own."""
    return Ledger(LANGUAGE_MODELS)


_INSTALL = f"The supported version is {SUPPORTED_SGLANG}, and `sglang-xpu setup` installs it."


def _problem_lines(unit: Unit) -> str:
    return "".join(f"\n  {name}: {problem}" for name, problem in unit.problems.items())


def _refusal(unit: Unit, launch: Launch) -> str:
    """Returns the message for a launch that needs this broken unit, with any workaround."""
    lines = [
        f"sglang-xpu cannot serve {launch.name} on SGLang {sglang.__version__}, "
        f"because it cannot supply {unit.title}:{_problem_lines(unit)}",
        (unit.part and unit.part.workaround) or unit.feature.workaround,
    ]
    served = {seam.target: seam.serves for seam in unit.seams}
    names = {served.get(target) or "" for target in unit.problems}
    if all(name and sglang_provider.has_code(name) for name in names):
        setting = ",".join(f"{name}=sglang" for name in sorted(names))
        lines.append(f"SGLANG_XPU_PROVIDER={setting} leaves that part to SGLang's own kernels.")
    return "\n".join(filter(None, lines))


def _remedies() -> Iterator[str]:
    yield _INSTALL
    if not stand_in.installed():  # SGLang can start without us only if it has Intel's wheel
        yield "SGLANG_XPU_DISABLE=1 runs SGLang without the plugin."
