"""Sampling without Intel's wheel."""

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.core.seam import relies_on

FEATURE = Feature("sampling")


def resolve_arguments(launch: Launch) -> None:
    from sglang.srt.arg_groups.overrides import caller_supplied

    if stand_in.installed() and not caller_supplied(launch.args, "sampling_backend"):
        launch.args.sampling_backend = "pytorch"
    stand_in.refuse_wheel_flags(launch.args, "sampling_backend")


SEAMS = (
    relies_on(
        "sglang.srt.arg_groups.overrides.caller_supplied",
        "server_args, field",
        "Tells us whether the user named a sampler.",
    ),
)
