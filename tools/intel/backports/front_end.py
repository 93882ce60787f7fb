"""Adds the parts of the later language that 3.3 lacks: descriptors, constexpr functions and richer constants."""

import ast

import triton
import triton.language as tl
from triton.compiler import code_generator
from triton.compiler.code_generator import ASTFunction, CodeGenerator
from triton.language import core, semantic
from triton.runtime import JITFunction

_plain_attribute = CodeGenerator.visit_Attribute
_plain_call = CodeGenerator.call_JitFunction
_plain_deserialize = ASTFunction.deserialize
_plain_mangle = code_generator.mangle_ty
_plain_map = code_generator._apply_to_tuple_values
_plain_store = semantic.descriptor_store
_plain_tuple = core.tuple.__init__
_same_dtype = core.dtype.__eq__
_unwrap = core._constexpr_to_value


@core.builtin
def make_tensor_descriptor(base, shape, strides, block_shape, padding_option="zero", _builder=None):
    """Makes 3.3's experimental descriptor, which `descriptors.lower` turns into block pointers."""
    if _unwrap(padding_option) != "zero":
        raise NotImplementedError("This rig pads a descriptor only with zeros.")
    if _unwrap(block_shape[-1]) * base.dtype.element_ty.primitive_bitwidth < 128:
        raise ValueError("A descriptor's block must have at least 16 bytes in its last dimension.")
    shape = [semantic.cast(semantic.to_tensor(size, _builder), tl.int32, _builder) for size in shape]
    made = semantic.make_tensor_descriptor(base, shape, list(strides), block_shape, _builder)
    return core._experimental_tensor_descriptor_base(made.handle, made.block_type)  # One value, as helpers need.


def _store_with_cast(descriptor, value, offsets, builder):
    return _plain_store(descriptor, semantic.cast(value, descriptor.dtype, builder), offsets, builder)


def _mangle(kind):
    if isinstance(kind, core.tensor_descriptor_base_type):
        return f"D{_plain_mangle(kind.block_type)}"
    return _plain_mangle(kind)


def _deserialize(prototype, function):
    """Returns a helper's arguments. 3.3 wraps each as a tensor, even a descriptor."""

    def restore(value):
        if isinstance(value, core.tuple):
            value.values = [restore(member) for member in value.values]
        elif isinstance(value, tl.tensor) and isinstance(value.type, core.tensor_descriptor_base_type):
            return core._experimental_tensor_descriptor_base(value.handle, value.type.block_type)
        return value

    return restore(_plain_deserialize(prototype, function))


def constexpr_function(function):
    """Lets a kernel call a Python function on compile-time values."""

    def call(*args, _builder=None, **kwargs):
        result = function(*map(_unwrap, args), **{name: _unwrap(value) for name, value in kwargs.items()})
        return result if _builder is None else tl.constexpr(result)

    setattr(call, core.TRITON_BUILTIN, True)
    return call


def _call(generator, function, args, kwargs):
    # 3.3 tells helpers apart by their bare names, so it would take one module's `decode` for another's.
    function.__name__ = f"{function.module}.{function.fn.__name__}"
    return _plain_call(generator, function, args, kwargs)


def _visit_attribute(generator, node):
    """Also reads a field of a compile-time record, such as a named tuple."""
    if isinstance(node.value, ast.Name) and node.attr != "value":
        record = generator.visit(node.value)
        if isinstance(record, tl.constexpr):
            field = getattr(record.value, node.attr)
            return field if callable(field) else tl.constexpr(field)
    return _plain_attribute(generator, node)


def _visit_boolean(generator, node):
    """Compiles `and` and `or` with any number of operands, and short-circuits on compile-time operands."""
    is_and = isinstance(node.op, ast.And)
    combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    result = None
    for operand in map(generator.visit, node.values):
        if isinstance(operand, tl.tensor):
            result = operand if result is None else combine(result, operand, _builder=generator.builder)
        elif bool(operand) != is_and:
            return operand
    return operand if result is None else result


def _visit_list_comprehension(generator, node):
    (loop,) = node.generators
    results = []
    for member in generator.visit(loop.iter):
        generator.set_value(loop.target.id, member)
        results.append(generator.visit(node.elt))
    return core.tuple(results)


def _make_tuple(self, members, type=None):
    """Lets a tuple hold None."""
    _plain_tuple(self, [tl.constexpr(None) if member is None else member for member in members], type)


def _map_tuple(members, function):
    """Lets a tuple that holds None be assigned and returned."""
    return _plain_map(members, lambda member: tl.constexpr(None) if _unwrap(member) is None else function(member))


def install():
    tl.make_tensor_descriptor = make_tensor_descriptor
    semantic.validate_descriptor_block = lambda shape, dtype: None  # Those limits are NVIDIA's.
    semantic.descriptor_store = _store_with_cast
    code_generator.mangle_ty = _mangle
    ASTFunction.deserialize = _deserialize
    descriptor_type = core.tensor_descriptor_base_type
    descriptor_type.is_block, descriptor_type.scalar = lambda kind: False, None  # A tensor asks its type for these.

    triton.constexpr_function = constexpr_function
    tl.constexpr.__getitem__ = lambda constant, index: tl.constexpr(constant.value[_unwrap(index)])
    core.tuple.__init__ = _make_tuple
    code_generator._apply_to_tuple_values = _map_tuple
    core.dtype.__eq__ = lambda kind, other: _same_dtype(kind, _unwrap(other))  # 3.3's is false for any constexpr.
    CodeGenerator.call_JitFunction = _call
    CodeGenerator.visit_Attribute = _visit_attribute
    CodeGenerator.visit_BoolOp = _visit_boolean
    CodeGenerator.visit_ListComp = _visit_list_comprehension
    # Triton's own key looks up every name in the source, even a later version's in a dead branch.
    JITFunction.cache_key = property(lambda function: function.module)
