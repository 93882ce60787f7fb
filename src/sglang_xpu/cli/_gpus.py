"""Finds Intel GPUs on the PCI bus, which needs neither torch nor a driver. As a program, it exits 0 if there is one."""

import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")

# The high bytes of the device ids of HD, UHD and Iris graphics, from Sandy Bridge to Raptor Lake. PyTorch's XPU builds
# start with Arc, so a machine that has only one of these has no GPU for us.
_BEFORE_ARC = bytes.fromhex("01 04 0a 0c 0d 0f 16 19 1a 22 31 3e 45 46 49 4c 4e 59 5a 87 8a 9a 9b a7")


@dataclass(frozen=True)
class Gpu:
    address: str
    device_id: str
    render_node: Path | None  # the expected path, which may not exist; None if no kernel driver has taken the GPU
    kernel_driver: str | None  # xe or i915
    memory_window: int  # the size of the BAR through which the CPU sees its memory, in bytes; 0 if unknown

    @property
    def integrated(self) -> bool:
        """Whether this is an integrated GPU. Intel always puts those at the same PCI address."""
        return self.address.endswith(":00:02.0")


def intel_gpus() -> list[Gpu]:
    found = []
    for folder in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        vendor, pci_class, device = (int((folder / name).read_text(), 16) for name in ("vendor", "class", "device"))
        if vendor == 0x8086 and pci_class >> 16 == 0x03 and device >> 8 not in _BEFORE_ARC:  # 3 is a display controller
            nodes = (ROOT / "dev/dri" / node.name for node in folder.glob("drm/renderD*"))
            taken_by = (folder / "driver").readlink().name if (folder / "driver").is_symlink() else None
            found.append(Gpu(folder.name, f"8086:{device:04x}", next(nodes, None), taken_by, _memory_window(folder)))
    return found


def _memory_window(folder: Path) -> int:
    """Returns the size of BAR 2. The file has a line for each BAR, with its first address, last address and flags."""
    if not (folder / "resource").exists():
        return 0
    first, last, _ = (int(number, 16) for number in (folder / "resource").read_text().splitlines()[2].split())
    return last and last - first + 1


if __name__ == "__main__":
    sys.exit(not intel_gpus())
