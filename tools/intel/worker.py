"""Compiles one job to SPIR-V with Intel's Triton. Run `worker.py SITE FEATURES` in a folder that holds job.py.

It runs as a subprocess because both Tritons are called `triton`, and because Intel's can abort.
"""

import importlib
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace


def main(site: str, features: str) -> None:
    sys.path[:0] = [site, os.getcwd()]
    from backports import front_end, stages
    from triton._C.libtriton import ir
    from triton.backends import backends
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, CompilationError

    front_end.install()
    # The backend builds a SYCL helper only to name the GPU. Given no name, it trusts our target. Triton loads that
    # module by path, so it can be reached only through one of its functions.
    helper = SimpleNamespace(parse_device_arch=lambda _: "")
    backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: helper
    backend = backends["intel"].compiler(GPUTarget("xpu", json.loads(features), 32))

    job = importlib.import_module("job")
    given = dict(job.OPTIONS)
    given["threads_per_warp"] = given.pop("warp_size", 32)  # Its name in 3.3.
    grf_mode = given.pop("grf_mode", "default")  # This option goes to the driver's compiler.
    if unknown := given.keys() - {"num_warps", "num_stages", "threads_per_warp", "enable_fp_fusion"}:
        sys.exit(f"Launch options that Intel's Triton would refuse or ignore: {sorted(unknown)}")
    options = backend.parse_options(given)

    context = ir.context()
    context.disable_multithreading()
    ir.load_dialects(context)
    backend.load_dialects(context)
    attributes = {path: [["tt.divisibility", 16]] for path in job.MULTIPLES_OF_16}
    source = ASTSource(job.KERNEL, job.SIGNATURE, job.CONSTANTS, attributes)
    try:
        module = source.make_ir(options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
    except CompilationError as error:
        sys.exit(_with_causes(error))
    lowered = stages.lower(module, backend, options)

    Path("kernel.spv").write_bytes(lowered.spirv)
    Path("kernel.ttgir").write_text(lowered.ttgir)
    facts = {
        "entry": lowered.metadata["name"],
        "warps": options.num_warps,
        "warp_size": lowered.metadata["threads_per_warp"],
        "shared_bytes": lowered.metadata["shared"],
        "grf_mode": grf_mode,
        "has_dot": "tt.dot " in lowered.ttir,
        "has_float64": bool(re.search(r"[ <x]f64\b", lowered.ttir)),
    }
    Path("facts.json").write_text(json.dumps(facts))


def _with_causes(error: BaseException) -> str:
    """Describes an error from the kernel's line down to its cause, without the compiler's own long traceback."""
    return f"{error}\n{_with_causes(error.__cause__)}" if error.__cause__ else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    main(*sys.argv[1:])
