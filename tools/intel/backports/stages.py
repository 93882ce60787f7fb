"""Runs 3.3's stages from Triton's IR to SPIR-V, with the later versions' steps between them."""

import re
from pathlib import Path
from typing import NamedTuple

from backports import block_io, descriptors
from triton._C.libtriton import intel, ir, passes


class Lowered(NamedTuple):
    ttir: str
    ttgir: str
    spirv: bytes
    metadata: dict


def lower(module, backend, options) -> Lowered:
    metadata: dict = {}
    module = backend.make_ttir(module, metadata, options)
    ttir = str(module)
    if descriptors.MAKE in ttir:
        options.num_stages = 1  # 3.3's prefetcher aborts unless the loop carries the pointer.
        # `descriptors` chooses the 2D block loads by the later rules of alignment, so 3.3 must not add its own.
        intel.passes.ttgpuir.add_materialize_block_pointer = lambda manager: None
        module = _parse(descriptors.lower(ttir, backend.properties["has_subgroup_2d_block_io"]), module.context)
        _run(module, passes.common.add_canonicalizer, passes.common.add_cse, passes.common.add_licm)
    module = backend.make_ttgir(module, metadata, options, backend.properties)
    ttgir = _with_barriers(str(module))
    llir = backend.make_llir(_parse(ttgir, module.context), metadata, options)
    llir = block_io.with_aligned_bases(llir)
    if options.enable_fp_fusion:
        llir = _with_contraction(llir)
    return Lowered(ttir, ttgir, backend.make_spv(llir, metadata, options), metadata)


def _with_barriers(ttgir: str) -> str:
    """Adds barriers around each layout conversion that follows a reduction, to avoid a bug in 3.3.

    3.3 assumes that a conversion within a warp needs no shared memory, but then uses shared memory for it. After a
    reduction, that overwrites results which other warps have yet to read. Later versions use shuffles instead.
    """
    after_reduction = r"(?m)^( +\}\) : .*\n)( +%\w+ = ttg\.convert_layout.*\n)"
    return re.sub(after_reduction, r"\1gpu.barrier\n\2gpu.barrier\n", ttgir)


def _with_contraction(llir: str) -> str:
    """Lets a product and a sum become one multiply-add. The later versions do not allow that for a difference."""
    return re.sub(r"= (fadd|fmul) (?=float|half|<)", r"= \1 contract ", llir)


def _parse(text: str, context):
    Path("module.mlir").write_text(text)
    module = ir.parse_mlir_module("module.mlir", context)
    module.context = context
    return module


def _run(module, *steps) -> None:
    manager = ir.pass_manager(module.context)
    for add in steps:
        add(manager)
    manager.run(module)
