"""Finds in one pass the Python modules that import or define a hooked object, so that SGLang searches only those."""

import contextlib
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from sglang.srt.plugins import hook_registry

from sglang_xpu.integration.core.seam import Seam, relies_on

_REGISTRY = "sglang.srt.plugins.hook_registry.HookRegistry"


def _modules_that_hold(targets: Iterable[str]) -> dict[str, ModuleType]:
    originals = {}
    for target in targets:
        owner, _, name = target.rpartition(".")
        with contextlib.suppress(Exception):  # SGLang reports a target that it cannot find
            original = getattr(pkgutil.resolve_name(owner), name)
            originals[id(original)] = original
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if isinstance(module, ModuleType) and not originals.keys().isdisjoint(map(id, list(vars(module).values())))
    }


@contextlib.contextmanager
def narrowed_search(registry: Any) -> Iterator[None]:
    """In this block, SGLang's search sees a `sys.modules` with only the modules that hold the registry's targets."""
    hook_registry.sys = SimpleNamespace(**vars(sys) | {"modules": _modules_that_hold(list(registry._hooks))})
    try:
        yield
    finally:
        hook_registry.sys = sys


def _narrow_each_search(apply_hooks: Callable[[], None]) -> None:
    def apply_hooks_quickly(registry: Any) -> None:
        with narrowed_search(registry):
            apply_hooks.__func__(registry)  # type: ignore[attr-defined]

    hook_registry.HookRegistry.apply_hooks = classmethod(apply_hooks_quickly)


SEAMS = (
    Seam(
        f"{_REGISTRY}.apply_hooks",
        "",
        "register",
        reason="There are 8,000 modules, and few of them hold a function that is hooked.",
        until="SGLang searches the modules once for all hooks.",
        hook=_narrow_each_search,
    ),
    relies_on(f"{_REGISTRY}._hooks", None, "Lists the targets of the hooks."),
)
