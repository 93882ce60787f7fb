"""Updates to the routed experts of a mixture-of-experts layer, from the three forms in which they are saved.

form                        module                  lora_A                          lora_B
peft's target_parameters    experts[.base_layer]    [experts * rank, inputs]        [outputs, rank * experts]
a module for each expert    experts.7.up_proj       [rank, inputs]                  [outputs, rank]
SGLang's stacks             experts.up_proj         [experts or 1, rank, inputs]    [experts or 1, outputs, rank]
"""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch

from sglang_xpu.adapters.layout import Layout, Target
from sglang_xpu.adapters.options import Options
from sglang_xpu.adapters.refusal import MERGE, OTHER_MODEL, Refusal
from sglang_xpu.adapters.update import Update

_FUSED = re.compile(r"(?P<experts>.+\.experts)(?:\.base_layer)*")
_PROJECTION = re.compile(r"(?P<experts>.+\.experts)(?:\.(?P<number>\d{1,9}))?\.(?P<projection>\w+)")
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def expert_updates(
    factors: Mapping[str, tuple[torch.Tensor, torch.Tensor]], options: Options, layout: Layout
) -> list[Update]:
    """Updates with a leading axis of experts, named <layer>.experts.<projection>."""
    # Any layer will do for the sizes, so a layer on another stage of a pipeline is read as it is there.
    targets = {target.kind: target for target in layout.targets if target.experts}
    experts = max((target.experts for target in targets.values()), default=0)
    updates = []
    separate: dict[str, dict[int, Update]] = defaultdict(dict)
    for module, (a, b) in factors.items():
        if not experts and layout.elsewhere(module):  # this stage has only dense layers, and needs only the name
            updates.append(Update(module, torch.empty(1, 0), torch.empty(0, 1), 1.0))
        elif not experts:
            raise layout.refusal(module)
        elif match := _FUSED.fullmatch(module):
            target = _fused_target(module, a, b, list(targets.values()))
            # peft numbers the rows of A by expert and then rank, but the columns of B by rank and then expert.
            a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
            b = torch.cat([b[:, ::2], b[:, 1::2]], 1) if target.alternate else b  # the pool takes slice after slice
            updates.append(options.update(f"{match['experts']}.{target.kind}", a, b))
        elif match := _PROJECTION.fullmatch(module):
            name = f"{match['experts']}.{_MIXTRAL.get(match['projection'], match['projection'])}"
            if (place := layout.find(name)) and place.target.alternate:
                raise Refusal(
                    f"it adapts {module}, but this model interleaves gate and up, so they take LoRA only together, "
                    f"as peft's target_parameters saves them. {MERGE}"
                )
            update = options.update(module, a, b)
            if match["number"] is None:
                updates.append(Update(name, _for_each(a, experts), _for_each(b, experts), update.scale))
            else:
                _file(separate[name], int(match["number"]), update, options, experts)
        else:
            raise Refusal(f"it adapts {module}, which is no projection of a routed expert. {MERGE}")
    return updates + [_stack(name, each, experts) for name, each in separate.items()]


def _fused_target(module: str, a: torch.Tensor, b: torch.Tensor, targets: list[Target]) -> Target:
    """peft's keys tell only how deeply it wrapped the module. The sizes tell the parameter: no two can be alike."""
    for target in targets:
        rows = max(a.numel() // (target.inputs * target.experts), 1) * target.experts
        if (a.shape, b.shape) == ((rows, target.inputs), (sum(target.widths), rows)):
            return target
    sizes = " or ".join(f"{target.kind} ({target.inputs} to {sum(target.widths)})" for target in targets)
    raise Refusal(
        f"the factors of {module} have shapes {list(a.shape)} and {list(b.shape)}, which do not fit "
        f"{targets[0].experts} experts' {sizes}. {OTHER_MODEL} If not: {MERGE}"
    )


def _for_each(factor: torch.Tensor, experts: int) -> torch.Tensor:
    return factor.expand(experts, -1, -1) if factor.shape[:-2] == (1,) else factor


def _file(each: dict[int, Update], number: int, update: Update, options: Options, experts: int) -> None:
    if not options.selection.has(update.name):
        raise Refusal(
            f"it has factors for {update.name}, which its configuration leaves out. "
            "Use the configuration that was saved with these weights."
        )
    if number >= experts:
        raise Refusal(f"it adapts {update.name}, and this model has {experts} experts. {OTHER_MODEL}")
    if number in each:
        raise Refusal(f"{each[number].name} and {update.name} are the same module. Save one adapter at a time.")
    first = next(iter(each.values()), update)
    if (update.a.shape[1:], update.b.shape[:-1]) != (first.a.shape[-1:], first.b.shape[-2:-1]):
        raise Refusal(
            f"the factors of {update.name} have shapes {list(update.a.shape)} and {list(update.b.shape)}, but each "
            f"expert needs two matrices, for the same sizes as {first.name}. Save the adapter again."
        )
    each[number] = update


def _stack(name: str, each: dict[int, Update], experts: int) -> Update:
    """Experts that the adapter leaves alone, and ranks below the highest, are filled with zeros."""
    widest = max(each.values(), key=lambda update: update.rank)
    scale = max((update.scale for update in each.values()), key=abs) or 1.0
    a, b = (torch.zeros(experts, *factor.shape, device="cpu") for factor in (widest.a, widest.b))
    for number, update in each.items():
        a[number, : update.rank] = update.a
        b[number, :, : update.rank] = update.b.float() * (update.scale / scale)
    return Update(name, a, b, scale)
