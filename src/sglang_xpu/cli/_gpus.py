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
    render_node: Path | None  # where it should be; None while no kernel driver has taken the GPU


def intel_gpus() -> list[Gpu]:
    found = []
    for folder in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        vendor, kind, device = (int((folder / name).read_text(), 16) for name in ("vendor", "class", "device"))
        if vendor == 0x8086 and kind >> 16 == 0x03 and device >> 8 not in _BEFORE_ARC:
            nodes = (ROOT / "dev/dri" / node.name for node in folder.glob("drm/renderD*"))
            found.append(Gpu(folder.name, f"8086:{device:04x}", next(nodes, None)))
    return found


if __name__ == "__main__":
    sys.exit(not intel_gpus())
