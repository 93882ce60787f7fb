"""The `sglang` provider: it leaves SGLang's own code, or Intel's wheel, in place."""

from sglang_xpu import providers
from sglang_xpu.device import Device
from sglang_xpu.host import stand_in
from sglang_xpu.ops.spec import Op
from sglang_xpu.providers import Offer, hookimpl

# For these SGLang has kernels of its own. For the other families it only calls `sgl_kernel`.
WITHOUT_WHEEL = ("lora", "expert_lora", "gdn", "dit")


def _has_code(name: str) -> bool:
    return name.partition(".")[0] in WITHOUT_WHEEL or not stand_in.installed()


def keeps(name: str) -> bool:
    """Whether the user left an op or a family to SGLang, so that our seams for it stay out."""
    return providers.by_hand(name) == "sglang" and _has_code(name)


def by_wheel() -> set[str]:
    """The ops for which SGLang calls Intel's wheel, and so never reaches us."""
    return set() if stand_in.installed() else stand_in.ops()


class OwnCode:
    @hookimpl
    def sglang_xpu_offer(self, op: Op, device: Device) -> Offer:
        if op.name in by_wheel():
            return Offer("sglang", priority=25)
        if op.name not in stand_in.ops() and _has_code(op.family):
            return Offer("sglang", priority=0)
        return Offer("sglang", declined="SGLang needs Intel's sgl_kernel for it", priority=0)


def offer() -> None:
    providers.add(OwnCode(), "sglang")
    for name in by_wheel():
        for provider in "triton", "torch":
            providers.reject(name, provider, "SGLang calls Intel's sgl_kernel for it")
