"""Writing new keys and values into the KV cache."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.kv_cache import cases, fallback, kernels, reference
from sglang_xpu.ops.kv_cache.spec import KvStore

OPS = (
    Op(
        "kv_cache",
        reference.store,
        fallback.store,
        kernels.store,
        spec=KvStore,
        edges=cases.EDGES,
        checked=cases.checked,
        work=cases.work,
        timed=cases.timed,
    ),
)
