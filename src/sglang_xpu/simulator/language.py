"""Makes Triton's interpreter accept what the compiler accepts, and patches `tl` once instead of at every launch."""

import ast
import functools
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

SCALAR_TYPES = {
    name: tl.str_to_ty(name, None)
    for name in ("u1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "fp16", "fp32", "fp64")
}

_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{name: getattr(np, name) for name in ("tanh", "sqrt", "sin", "cos", "floor", "ceil", "rint")},
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_log2f": np.log2,
    "fast_dividef": np.divide,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
}


def scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _range(arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> Iterator[Any]:
    """Replaces `range` in kernels. As in compiled code, the loop variable is an int32 or int64 tensor."""
    bounds = [0, arg1] if arg2 is None else [arg1, arg2]
    bounds.append(1 if step is None else step)
    wide = any(bound.dtype.int_bitwidth == 64 if isinstance(bound, tl.tensor) else bound >= 2**31 for bound in bounds)
    return (scalar(value, tl.int64 if wide else tl.int32) for value in range(*bounds))


class _RangeRewriter(interpreter.ASTTransformer):
    """Makes a kernel's `for ... in range(...)` call `_range`."""

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and isinstance(node.iter.func, ast.Name) and node.iter.func.id == "range":
            node.iter.func.id = "simulated_range"
        return node


def _elementwise(function: Callable[..., Any], *args: Any) -> Any:
    """Runs a libdevice function as the numpy function `function`."""
    first, *rest = map(interpreter_semantic.to_tensor, args)
    for other in rest:
        first, _ = interpreter_semantic.broadcast_impl_value(first, other)
    if first.dtype not in (tl.float32, tl.float64):
        raise ValueError(f"libdevice takes float32 or float64, not {first.dtype}.")
    values = function(first.handle.data, *(other.handle.data for other in rest))
    return tl.tensor(TensorHandle(values.astype(first.handle.data.dtype), first.dtype), first.type)


def _with_semantic(owner: Any, name: str, member: Any, builder: Any, scope: Any) -> None:
    """Patches the builtin `owner.name` permanently, so that it always runs with the interpreter's semantics."""

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs["_semantic"] = interpreter_semantic
        return member(*args, **kwargs)

    call.__name__ = name
    setattr(owner, name, call)


def _call_jit_function(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return helper.rewrite()(*args, **kwargs)


def install() -> None:
    # Patching once, up front, also covers aliases such as `exp = tl.exp`, which are bound before any launch.
    interpreter._patch_attr = _with_semantic
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = _call_jit_function
    tl.range = tl.core.range = interpreter.simulated_range = _range  # a kernel sees the interpreter's globals
    interpreter.FunctionRewriter.ast_transformer = _RangeRewriter()
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(_elementwise, function))
