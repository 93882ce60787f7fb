"""A compiled kernel: its code, and what its `.ze_info` section tells the driver about it."""

import yaml

from tools.xe2.errors import Error
from tools.xe2.listing import parse


class Kernel:
    """Takes three sections as `ocloc disasm` writes them: `.text.ENTRY.asm`, `.ze_info` and `.data.const`."""

    def __init__(self, listing: str, ze_info: str, entry: str, constants: bytes = b"") -> None:
        described = {each["name"]: each for each in yaml.load(ze_info, yaml.CSafeLoader)["kernels"]}
        if entry not in described:
            raise Error(f".ze_info describes {', '.join(described)}, but not {entry}")
        info, environment = described[entry], described[entry]["execution_env"]
        self.entry = entry
        self.constants = constants
        self.code, self.labels = parse(listing)
        self.simd: int = environment["simd_size"]
        self.registers: int = environment["grf_count"]
        self.spilled_bytes: int = environment.get("spill_size", 0)
        self.static_shared_bytes: int = environment.get("slm_size", 0)
        self.inline_payload_bytes: int = environment.get("inline_data_payload_size", 0)
        self.payload_arguments: list[dict] = info.get("payload_arguments", [])
        self.per_thread_arguments: list[dict] = info.get("per_thread_payload_arguments", [])
        buffers = info.get("per_thread_memory_buffers", [])
        self.scratch_bytes: int = sum(buffer["size"] for buffer in buffers if buffer["type"] == "scratch")
