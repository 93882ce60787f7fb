"""The report's allow-list: every field and variable that it may hold, with the filter that its value goes through.

Anything else is not written, so a new key in the JSON of `doctor`, `verify` or `bench` needs a line here.
"""

import re
from collections.abc import Callable
from typing import Any

from sglang_xpu import simulator
from sglang_xpu.cli.report import wording

Filter = Callable[[Any], Any]  # takes a value, and returns the part of it that may be shown


def _of_type(types: Any, keep: Filter) -> Filter:
    return lambda value: None if value is None else keep(value) if isinstance(value, types) else wording.GAP


def _fields(**filters: Filter) -> Filter:
    """Keeps only the named keys of an object, each through its own filter."""
    return _of_type(dict, lambda value: {key: keep(value[key]) for key, keep in filters.items() if key in value})


def _list_of(keep: Filter) -> Filter:
    return _of_type(list, lambda values: list(map(keep, values)))


def _by_name(keep: Filter) -> Filter:
    """Keeps every entry of an object whose keys are names, such as those of ops."""
    return _of_type(dict, lambda values: {wording.name(key): keep(value) for key, value in values.items()})


def _matching(pattern: str) -> Filter:
    """Keeps a string that matches `pattern`. Stray quotes and a carriage return stay, as they may be the fault."""
    return _of_type(str, lambda value: value if re.fullmatch(rf"[\"']?(?:{pattern})?[\"']?\r?", value) else wording.GAP)


def _pieces(pattern: str) -> Filter:
    """Keeps only the pieces of a string that match `pattern`."""
    return _of_type(str, lambda value: "".join(re.findall(pattern, value)) or wording.GAP)


NUMBER = _of_type(int | float, lambda value: value)  # or a boolean
NAME, TEXT = _of_type(str, wording.name), _of_type(str, wording.text)
SWITCH = _matching(r"(?i:\d|true|false|yes|no|on|off)")
HIDDEN = _matching("")  # shows only that the variable is set

VARIABLES = {
    **dict.fromkeys(("SGLANG_XPU_DISABLE", "SGLANG_XPU_STRICT", "SGLANG_XPU_INSIST"), SWITCH),
    "SGLANG_XPU_DEVICE": _matching("(?i:xpu|cuda)"),
    "SGLANG_XPU_PROVIDER": lambda value: NAME(_matching(r"(?i:[a-z][\w.]*[=,]? ?)*+")(value)),
    "SGLANG_XPU_SIMULATED_CARD": _matching("|".join(simulator.CARDS)),
    "SGLANG_XPU_SIMULATED_DRIVER": _matching(r"\d\d\.\d\d"),
    "ZE_AFFINITY_MASK": _matching(r"\d\d?(?:\.\d)?(?:, ?\d\d?(?:\.\d)?)*"),
    "ZE_FLAT_DEVICE_HIERARCHY": _matching("FLAT|COMPOSITE|COMBINED"),
    "ONEAPI_DEVICE_SELECTOR": _matching(r"(?:!?(?:level_zero|opencl|\*):(?:(?:gpu|cpu|\*|\d\d?),?)+;?)+"),
    "ONEAPI_ROOT": HIDDEN,
    "TORCHINDUCTOR_XPU_KERNEL_FORMAT": _matching("spv|zebin"),
    "CCL_ZE_IPC_EXCHANGE": _matching("pidfd|drmfd|sockets"),
    "CCL_ATL_TRANSPORT": _matching("ofi|mpi"),
    **dict.fromkeys(("CCL_TOPO_P2P_ACCESS", "CCL_ENABLE_SYCL_KERNELS"), SWITCH),
    **dict.fromkeys(("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "ZES_ENABLE_SYSMAN"), SWITCH),
    **dict.fromkeys(("SYCL_UR_USE_LEVEL_ZERO_V2", "SYCL_CACHE_PERSISTENT"), SWITCH),
    **dict.fromkeys(("UR_L0_USE_IMMEDIATE_COMMANDLISTS", "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS"), SWITCH),
    **dict.fromkeys(("TRITON_INTERPRET", "TRITON_INTEL_PREDICATED_LOAD", "TRITON_INTEL_PREDICATED_STORE"), SWITCH),
    **dict.fromkeys(("NEOReadDebugKeys", "EnableDeferBacking"), SWITCH),
}

# The version of a home-built package or Linux kernel may end in its builder's name, so only known suffixes are kept.
_RELEASE = r"(?:^| and )\d+(?:\.\d+)*(?:(?:a|b|rc|\.dev|\.post)\d+)*(?:\+(?:xpu|cpu|cu\d+|git[0-9a-f]{7,10})\b)?"
VERSIONS = _fields(
    **dict.fromkeys(("sglang-xpu", "sglang", "torch"), _pieces(_RELEASE)),
    triton=_pieces(rf"{_RELEASE}| \((?:pytorch-)?triton(?:-xpu)?\)"),
    python=_pieces(_RELEASE),
    system=_pieces(r"^Linux-\d+\.\d+\.\d+(?:-\d+\b)?|-WSL2\b|-x86_64\b|-with-glibc\d\.\d+$"),
)
DEVICE = _fields(
    kind=NAME,
    family=NAME,
    name=NAME,
    driver=_matching(r"\d+(?:[.+]\d+){1,4}"),
    cores=NUMBER,
    matrix_units=NUMBER,
    float64=NUMBER,
)

DOCTOR = _fields(
    format=NUMBER,
    ok=NUMBER,
    versions=VERSIONS,
    pci=_list_of(_matching(r"8086:[0-9a-f]{4} at [0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")),
    devices=_list_of(DEVICE),
    active=NUMBER,
    why=TEXT,
    kernel_ran=NUMBER,
    sgl_kernel=TEXT,
    seams=_list_of(
        _fields(
            feature=NAME,
            stops=NAME,
            target=_matching(r"(?:sglang|sglang_xpu|fastapi|starlette)(?:\.\w+)+"),
            kind=NAME,
            reason=TEXT,
            until=TEXT,
            state=NAME,
            problem=TEXT,
            fault=NAME,
        )
    ),
    ops=_list_of(_fields(op=NAME, provider=NAME, why=TEXT, usual=NUMBER)),
    findings=_list_of(_fields(name=NAME, cause=TEXT, fix=TEXT, fatal=NUMBER)),
    notes=_by_name(TEXT),
)
VERIFY = _fields(
    format=NUMBER,
    ok=NUMBER,
    versions=VERSIONS,
    device=DEVICE,
    models=_list_of(NAME),
    cases=_list_of(_fields(op=NAME, provider=NAME, case=NAME, error=NUMBER, failure=TEXT)),
)
_TIMES = _by_name(NUMBER)
BENCH = _fields(
    format=NUMBER,
    versions=VERSIONS,
    device=DEVICE,
    model=NAME,
    bytes_per_second=NUMBER,
    flops_per_second=NUMBER,
    ops=_list_of(
        _fields(
            op=NAME,
            case=NAME,
            floor=NUMBER,
            eager=_TIMES,
            graph=_TIMES,
            failed=_by_name(TEXT),
            spread=_by_name(_TIMES),
            modelled=_fields(floor=NUMBER, likely=NUMBER),
        )
    ),
)
TUNING = _fields(
    format=NUMBER,
    tiles=_by_name(_by_name(lambda value: NAME(value) if isinstance(value, str) else NUMBER(value))),
    providers=_by_name(NAME),
    tried=_list_of(NAME),
)


def _part(result: Filter) -> Filter:
    return _fields(command=_list_of(NAME), outcome=NAME, why=TEXT, seconds=NUMBER, result=result, log=_list_of(TEXT))


REPORT = _fields(
    format=NUMBER,
    simulated=NUMBER,
    versions=VERSIONS,
    variables=_fields(**VARIABLES),
    tuning=_list_of(_fields(file=NAME, content=TUNING, error=TEXT)),
    doctor=_part(DOCTOR),
    verify=_part(VERIFY),
    bench=_part(BENCH),
)
