"""LoRA on the experts of an MoE layer."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.expert_lora import cases, fallback, reference
from sglang_xpu.ops.expert_lora.kernels import index, update
from sglang_xpu.ops.expert_lora.spec import ExpertLora

OPS = (
    Op(
        "expert_lora.token_slots",
        reference.token_slots,
        fallback.token_slots,
        index.token_slots,
        spec=ExpertLora,
        edges=cases.TOKEN_SLOTS_EDGES,
        checked=cases.token_slots_checked,
        work=cases.token_slots_work,
        timed=cases.token_slots_timed,
    ),
    Op(
        "expert_lora.align",
        reference.align,
        fallback.align,
        index.align,
        spec=ExpertLora,
        edges=cases.ALIGN_EDGES,
        checked=cases.align_checked,
        work=cases.align_work,
        timed=cases.align_timed,
    ),
    Op(
        "expert_lora.add",
        reference.add,
        fallback.add,
        update.add,
        spec=ExpertLora,
        edges=cases.ADD_EDGES,
        checked=cases.add_checked,
        work=cases.add_work,
        timed=cases.add_timed,
        decoding=cases.add_decoding,
    ),
)
