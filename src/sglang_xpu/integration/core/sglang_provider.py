"""The `sglang` provider: it leaves SGLang's own code, or Intel's wheel, in place."""

from sglang_xpu import providers
from sglang_xpu.device import Device
from sglang_xpu.integration.core import feature, stand_in
from sglang_xpu.ops.core.op import Op, family_of
from sglang_xpu.providers import Offer, hookimpl


def has_code(name: str) -> bool:
    """Whether SGLang could serve an op or a family here without us."""
    return not stand_in.installed() or any(family_of(name) in each.sglang_has for each in feature.catalogue().values())


def keeps(name: str) -> bool:
    """Whether the user left an op or a family to SGLang, so that our seams for it stay out."""
    return providers.by_hand(name) == "sglang" and has_code(name)


def by_wheel() -> set[str]:
    """The ops for which SGLang calls Intel's wheel, and so never reaches us."""
    return set() if stand_in.installed() else stand_in.ops()


class SglangProvider:
    @hookimpl
    def sglang_xpu_offer(self, op: Op, device: Device) -> Offer:
        if op.name in by_wheel():
            return Offer("sglang", priority=25)
        if op.name not in stand_in.ops() and has_code(op.family):
            return Offer("sglang", priority=0)
        return Offer("sglang", declined="SGLang needs Intel's sgl_kernel for it", priority=0)


def offer() -> None:
    providers.add(SglangProvider(), "sglang")
    for name in by_wheel():
        for provider in "triton", "torch":
            providers.reject(name, provider, "SGLang calls Intel's sgl_kernel for it")
