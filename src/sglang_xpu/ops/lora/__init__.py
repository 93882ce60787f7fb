"""Dense LoRA: each row of a batch gets its own adapter's low-rank update."""

from sglang_xpu.ops.lora import cases, dispatch, plain
from sglang_xpu.ops.spec import Op

OPS = (
    Op(
        "lora.linear",
        plain.linear_reference,
        plain.linear,
        dispatch.linear,
        edges=cases.LINEAR_EDGES,
        shapes=cases.linear_shapes,
        work=cases.linear_work,
        timed=cases.linear_timed,
    ),
    Op(
        "lora.embedding",
        plain.embedding_reference,
        plain.embedding,
        dispatch.embedding,
        edges=cases.EMBEDDING_EDGES,
        shapes=cases.embedding_shapes,
        work=cases.embedding_work,
    ),
)
