"""The cards that can be imitated, described with the fields of `torch.xpu.get_device_properties`."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

COUNT = 2


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    device_id: int
    architecture: int  # SYCL's enumeration
    version: str
    total_memory: int
    gpu_subslice_count: int
    gpu_eu_count: int
    max_compute_units: int
    max_num_sub_groups: int
    sub_group_sizes: list[int]
    local_mem_size: int
    has_fp64: bool
    has_subgroup_2d_block_io: bool
    has_subgroup_matrix_multiply_accumulate: bool = True
    has_subgroup_matrix_multiply_accumulate_tensor_float32: bool = False
    has_bfloat16_conversions: bool = True
    has_fp16: bool = True
    has_atomic64: bool = True
    is_integrated_gpu: bool = False
    max_work_group_size: int = 1024
    platform_name: str = "sglang-xpu simulator"
    vendor: str = "Intel(R) Corporation"
    driver_version: str = "simulated"
    type: str = "gpu"
    uuid: str = ""


B580 = Card(
    name="Intel(R) Arc(TM) B580 Graphics (simulated)",
    device_id=0xE20B,
    architecture=0x5_0040_0000,
    version="20.1.0",
    total_memory=12 << 30,
    gpu_subslice_count=20,
    gpu_eu_count=160,
    max_compute_units=160,
    max_num_sub_groups=64,
    sub_group_sizes=[16, 32],
    local_mem_size=128 << 10,
    has_fp64=True,
    has_subgroup_2d_block_io=True,
)
A770 = Card(
    name="Intel(R) Arc(TM) A770 Graphics (simulated)",
    device_id=0x56A0,
    architecture=0x3_0DC0_0800,
    version="12.55.8",
    total_memory=16 << 30,
    gpu_subslice_count=32,
    gpu_eu_count=512,
    max_compute_units=512,
    max_num_sub_groups=128,
    sub_group_sizes=[8, 16, 32],
    local_mem_size=64 << 10,
    has_fp64=False,
    has_subgroup_2d_block_io=False,
)

fitted = B580


def fit(card: Card) -> None:
    """Swaps both GPUs for `card`, in this process and its forks."""
    global fitted
    fitted = card


@contextlib.contextmanager
def imitate(card: Card) -> Iterator[None]:
    before = fitted
    fit(card)
    try:
        yield
    finally:
        fit(before)


def need_float64() -> None:
    if not fitted.has_fp64:
        raise RuntimeError(f"Required aspect fp64 is not supported on the device: {fitted.name} has no float64.")


def checked(index: int) -> int:
    if not 0 <= index < COUNT:
        raise RuntimeError(f"The device index is out of range. It must be in [0, {COUNT}), but got {index}.")
    return index


class _Selected(threading.local):
    """Each thread has its own current device, and starts on the first, as in torch."""

    index = 0


selected = _Selected()
