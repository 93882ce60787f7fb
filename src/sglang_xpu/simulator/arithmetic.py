"""bfloat16 for the interpreter, which holds it as uint16 and would do integer arithmetic on the bits.

Each operation widens to float32 and rounds its result to nearest even, as a device does.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from sglang_xpu.simulator import cards


def _is_bfloat16(handle: Any) -> bool:
    return handle.dtype.name == "bf16"


def _widened(handle: Any) -> Any:
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values: np.ndarray) -> Any:
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


class Builder(InterpreterBuilder):
    def get_bf16(self, value: float) -> Any:
        return _rounded(np.array([value]))

    def get_fp64(self, value: float) -> Any:
        cards.need_float64()
        return super().get_fp64(value)

    def get_double_ty(self) -> Any:
        cards.need_float64()
        return tl.float64

    def cast_impl(self, source: Any, target: Any) -> Any:
        if target.scalar.is_fp64():
            cards.need_float64()
        source = _widened(source)
        return _rounded(source.data) if target.scalar.is_bf16() else super().cast_impl(source, target)

    def binary_op(self, left: Any, right: Any, op: Any) -> Any:
        result = super().binary_op(_widened(left), _widened(right), op)
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return _rounded(result.data) if _is_bfloat16(left) else result

    def ternary_op(self, first: Any, second: Any, third: Any, op: Any) -> Any:
        result = super().ternary_op(_widened(first), _widened(second), _widened(third), op)
        return _rounded(result.data) if _is_bfloat16(third) else result

    def unary_op(self, operand: Any, op: Any) -> Any:
        result = super().unary_op(_widened(operand), op)
        return _rounded(result.data) if _is_bfloat16(operand) else result

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        result = super().create_fma(_widened(x), _widened(y), _widened(z))
        return _rounded(result.data) if _is_bfloat16(z) else result

    def create_dot(self, a: Any, b: Any, total: Any, *precision: Any) -> Any:
        return super().create_dot(_widened(a), _widened(b), total, *precision)

    def create_make_tensor_descriptor(self, base: Any, shape: Any, strides: Any, *rest: Any, **more: Any) -> Any:
        """Intel's compiler makes 2D block loads of a descriptor's, and does not check that the hardware can do them."""
        if len(shape) > 1 and cards.fitted.has_subgroup_2d_block_io:
            width, pitch = (size.data.item() * base.dtype.element_ty.itemsize for size in (shape[-1], strides[-2]))
            if not 64 <= width <= pitch:
                raise ValueError(
                    f"A 2D block load needs rows of 64 bytes or more that do not overlap. "
                    f"This descriptor's have {width} bytes, and lie {pitch} apart."
                )
        return super().create_make_tensor_descriptor(base, shape, strides, *rest, **more)

    def create_atomic_rmw(self, op: Any, pointer: Any, value: Any, *rest: Any) -> Any:
        if _is_bfloat16(value):
            raise NotImplementedError("The simulator has no bfloat16 atomics.")
        return super().create_atomic_rmw(op, pointer, value, *rest)


def install() -> None:
    interpreter.interpreter_builder.__class__ = Builder
    reduce_or_scan = interpreter.ReduceScanOpInterface.apply

    def in_float32(operation: Any, operands: Any) -> Any:
        if not isinstance(operands, tuple) or not any(operand.dtype.is_bf16() for operand in operands):
            return reduce_or_scan(operation, operands)
        wide = tuple(operand.to(tl.float32) if operand.dtype.is_bf16() else operand for operand in operands)
        results = reduce_or_scan(operation, wide)
        return tuple(result.to(operand.dtype) for result, operand in zip(results, operands, strict=True))

    interpreter.ReduceScanOpInterface.apply = in_float32
