"""AutoRound, which stores its modules in GPTQ's or AWQ's packing, and may give each its own bits and group size."""

from collections.abc import Callable

from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers import awq, gptq
from sglang_xpu.weights.readers._config import Config, add_skipped_modules
from sglang_xpu.weights.refusal import unsupported
from sglang_xpu.weights.stored import Scheme

# Maps `packing_format`, without its "auto_round:" prefix, to the reader of a module's fields, as auto-round does.
PACKINGS: dict[str, Callable[[Config], Scheme | None]] = {
    **dict.fromkeys(("", "gptqmodel"), gptq.V2),
    **dict.fromkeys(("auto_gptq", "gptq", "auto"), gptq.V1),
    **dict.fromkeys(("auto_awq", "awq"), awq.scheme),
}


def _plan(config: Config) -> Plan:
    label = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"
    read = PACKINGS.get(label.removeprefix("auto_round").removeprefix(":"))

    def scheme(fields: Config) -> Scheme | None:
        if fields["bits"] >= 16:
            return None
        if not (read and fields.get("data_type", "int").startswith("int")):
            raise unsupported(f"AutoRound's {fields.get('data_type')} weights in the packing {label}")
        return read(fields)

    plan = Plan(scheme(config))
    for name, changes in (config.get("extra_config") or {}).items():
        plan.add(name, scheme({**config, **changes}))
    return add_skipped_modules(plan, config)


METHODS = {"auto-round": _plan}
