"""Times the self-check and kernel warm-up, at a first start and at a later one: python -m benchmarks.selfcheck"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch._dynamo  # noqa: F401 (a worker has it already, and the first op on the meta device would import it)

from benchmarks import _results
from sglang_xpu import device, ops
from sglang_xpu.bench import spread
from sglang_xpu.providers import selfcheck, warm_up

CORES = 8  # of a modest desktop


def start(specs, cache, cores):
    os.sched_setaffinity(0, cores)
    os.environ.update(XDG_CACHE_HOME=cache, TRITON_CACHE_DIR=cache, SGLANG_XPU_STRICT="1")
    device.current()  # a worker has opened the GPU and imported the ops by then
    names = list(ops.declared())
    began = time.perf_counter()
    selfcheck.ensure(specs, names)
    warm_up.load_kernels(specs)
    return time.perf_counter() - began


def measure(model):
    """Runs two first starts in parallel, each with an empty cache folder and its own cores, and then two later ones."""
    specs, spawn, usable = ops.examples()[model], multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    cores = usable[:CORES], usable[-CORES:]
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(2, spawn, max_tasks_per_child=1) as workers:
        caches = [tempfile.mkdtemp(dir=root) for _ in cores]
        first, later = (list(workers.map(start, [specs] * 2, caches, cores)) for _ in range(2))
    cases = sum(len(op.checked_cases(specs)) for op in ops.declared().values())
    return {"model": model, "cases": cases} | spread.medians({"first_seconds": first, "later_seconds": later})


def main():
    models = list(ops.examples())
    parser = _results.parser(__file__, __doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=["Llama-3.1-8B", "Qwen3.5-4B", "Qwen3-30B-A3B"])
    args = parser.parse_args()
    _results.save(args.output, rows=_results.shown(measure(name) for name in args.models))


if __name__ == "__main__":
    main()
