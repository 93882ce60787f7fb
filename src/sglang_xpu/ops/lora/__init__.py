"""Dense LoRA: each row of a batch gets its own adapter's low-rank update."""

from functools import partial

from sglang_xpu.ops.lora import cases, dispatch, plain, swiglu
from sglang_xpu.ops.spec import Op

OPS = (
    Op(
        "lora.linear",
        plain.linear_reference,
        plain.linear,
        dispatch.linear,
        edges=cases.LINEAR_EDGES,
        shapes=partial(cases.shapes, cases.linear, cases.layers),
        work=cases.linear_work,
        timed=partial(cases.timed, cases.linear, cases.layers),
    ),
    Op(
        "lora.swiglu",
        plain.swiglu_reference,
        plain.swiglu,
        swiglu.swiglu,
        edges=cases.SWIGLU_EDGES,
        shapes=partial(cases.shapes, cases.swiglu, cases.mlp_layers),
        work=cases.swiglu_work,
        timed=partial(cases.timed, cases.swiglu, cases.mlp_layers),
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
