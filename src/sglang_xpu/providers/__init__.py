"""Chooses each op's provider: the source of its implementation, such as our Triton kernels, torch or oneDNN."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pluggy

from sglang_xpu import device, ops, settings
from sglang_xpu.ops.core.op import family_of
from sglang_xpu.ops.core.spec import Specs, of_kind
from sglang_xpu.providers import offers as interface
from sglang_xpu.providers import onednn
from sglang_xpu.providers.offers import Offer, hookimpl

__all__ = [
    "Choice",
    "Offer",
    "add",
    "check_settings",
    "choice",
    "hookimpl",
    "offers",
    "reject",
    "requested_provider",
    "serve",
]

logger = logging.getLogger(__name__)

BUILT_IN = ("triton", "torch", "sglang")


@dataclass(frozen=True)
class Choice:
    provider: str
    run: Callable[..., Any] | None  # None where SGLang's own code stays in place
    why: str
    usual: bool = False  # true for the default: not chosen by a setting or a benchmark, nor as a fallback


class Registry:
    """The providers of this process, with those that were rejected or measured fastest."""

    def __init__(self) -> None:
        self.rejected: dict[tuple[str, str], str] = {}  # the reason, by op and provider
        self.preferred: dict[str, str] = {}  # the fastest provider, by op
        self.by_rows: dict[str, dict[int, str]] = {}  # by op: see `prefer_by_rows`
        self.plugins = pluggy.PluginManager("sglang_xpu")
        self.plugins.add_hookspecs(interface)
        self.plugins.register(interface.Torch(), "torch")
        self.plugins.register(interface.Triton(), "triton")
        self.plugins.register(onednn, onednn.NAME)
        self.plugins.load_setuptools_entrypoints("sglang_xpu")
        self.plugins.check_pending()


registry = functools.cache(Registry)


def packages() -> dict[str, str]:
    """Returns the versions of the installed packages that add a provider."""
    return {package.name: package.version for _, package in registry().plugins.list_plugin_distinfo()}


def add(provider: object, name: str) -> None:
    if not registry().plugins.has_plugin(name):
        registry().plugins.register(provider, name)
        device.replan()


def reject(op: str, provider: str, why: str) -> None:
    """Stops a provider from serving an op in this process."""
    registry().rejected[op, provider] = why
    device.replan()


def is_rejected(op: str, provider: str) -> bool:
    return (op, provider) in registry().rejected


def fit(name: str, specs: Specs) -> None:
    """Rejects oneDNN or our Triton kernels for an op, if they cannot serve one of the layers in `specs`."""
    op = ops.declared()[name]
    if name == onednn.OP and (why := next(filter(None, map(onednn.declines, op.checked_cases(specs))), None)):
        reject(name, onednn.NAME, why)
    if why := next(filter(None, map(op.declines_spec, of_kind(op.spec, specs))), None):
        reject(name, "triton", why)
        logger.warning("sglang-xpu: %s serves %s, because %s.", choice(name).provider, name, why)


def prefer(op: str, provider: str) -> None:
    """Ranks first the provider that measured fastest. SGLANG_XPU_PROVIDER and rejections still override this."""
    registry().preferred[op] = provider
    device.replan()


def prefer_by_rows(op: str, fastest: dict[int, str]) -> None:
    """Gives a matmul a provider for up to each number of rows, in rising order. The last serves any more rows too."""
    registry().by_rows[op] = fastest
    device.replan()


def preferred_by_rows(op: str) -> dict[int, str]:
    return registry().by_rows.get(op, {})


def offers(name: str) -> list[Offer]:
    """Returns every offer for an op, declined or not: the preferred provider's first, then by priority."""
    found = registry().plugins.hook.sglang_xpu_offer(op=ops.declared()[name], device=device.current())
    found = [dataclasses.replace(o, declined=registry().rejected.get((name, o.provider), o.declined)) for o in found]
    return sorted(found, key=lambda offer: (offer.provider != preferred(name), -offer.priority))


def preferred(op: str) -> str | None:
    return registry().preferred.get(op)


def runnable(name: str) -> dict[str, Callable[..., Any]]:
    """Returns the implementations of an op that can run here, by provider, the best first."""
    return {offer.provider: offer.run for offer in offers(name) if offer.run and not offer.declined}


def requested_provider(name: str) -> str | None:
    """Returns the provider that SGLANG_XPU_PROVIDER names for this op, for its op family or for all ops, if any."""
    chosen = settings.providers()
    return chosen.get(name) or chosen.get(family_of(name)) or chosen.get("")


def check_settings() -> None:
    """Raises ValueError if SGLANG_XPU_PROVIDER names an unknown op or provider. It does not touch the device."""
    targets = sorted({name for op in ops.declared().values() for name in (op.name, op.family)})
    known = sorted({*BUILT_IN, *(name for name, _ in registry().plugins.list_name_plugin())})
    for target, provider in settings.providers().items():
        if target and target not in targets:
            raise ValueError(f"SGLANG_XPU_PROVIDER names the op {target!r}. The ops are: {', '.join(targets)}.")
        if provider not in known:
            raise ValueError(f"SGLANG_XPU_PROVIDER names the provider {provider!r}. There are: {', '.join(known)}.")


@device.planned
def choice(name: str, rows: int | None = None) -> Choice:
    """Returns the provider that serves an op, and why. For a matmul, it may depend on the input's number of rows."""
    if rows is not None and (fastest := preferred_by_rows(name)):
        provider = fastest[next((most for most in fastest if rows <= most), max(fastest))]
        if run := runnable(name).get(provider):
            return Choice(provider, run, "measured fastest for this many rows")
    return _choice_for_any_input(name)


@device.planned
def _choice_for_any_input(name: str) -> Choice:
    all_offers, wanted = offers(name), requested_provider(name)
    usable = [offer for offer in all_offers if not offer.declined]
    if not usable:
        raise RuntimeError(f"Nothing can serve {name}: " + "; ".join(f"{o.provider}: {o.declined}" for o in all_offers))
    for offer in usable:
        if offer.provider == wanted:
            return Choice(offer.provider, offer.run, "chosen by SGLANG_XPU_PROVIDER")
    best = usable[0]
    if wanted:
        why = next((offer.declined for offer in all_offers if offer.provider == wanted), "it has no such op")
        logger.warning("sglang-xpu: %s cannot serve %s (%s), so %s does.", wanted, name, why, best.provider)
    passed_over = [f"{offer.provider}: {offer.declined}" for offer in all_offers[: all_offers.index(best)]]
    if passed_over:
        return Choice(best.provider, best.run, "; ".join(passed_over))
    if preferred(name) == best.provider:
        return Choice(best.provider, best.run, "measured fastest")
    return Choice(best.provider, best.run, "the default", usual=True)


def serving(name: str) -> set[str]:
    """Returns the providers that serve an op, at any number of rows."""
    return {choice(name, rows).provider for rows in preferred_by_rows(name)} or {choice(name).provider}


@device.planned
def serve(name: str, rows: int | None = None) -> Callable[..., Any]:
    """Returns the function that implements an op, without calling it."""
    chosen = choice(name, rows)
    if chosen.run is None:
        raise RuntimeError(
            f"{name} is left to SGLang ({chosen.why}), yet this launch needs ours: "
            f"set {name}=triton in SGLANG_XPU_PROVIDER."
        )
    return chosen.run
