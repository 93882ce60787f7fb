"""What the self-check and loading the kernels add to a first start, with no kernel compiled, and to later ones."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks import _results
from sglang_xpu import device, ops
from sglang_xpu.providers import selfcheck, warm_up


def start(specs):
    device.current()  # a worker has opened the GPU and imported the ops by then
    names = list(ops.declared())
    began = time.perf_counter()
    selfcheck.ensure(specs, names)
    warm_up.load_kernels(specs)
    return time.perf_counter() - began


def measure(model):
    specs = ops.examples()[model]
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, TRITON_CACHE_DIR=cache, SGLANG_XPU_STRICT="1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as workers:
            first, later = workers.map(start, [specs, specs])
    cases = sum(len(op.checked_cases(specs)) for op in ops.declared().values())
    return {"model": model, "cases": cases, "first_seconds": round(first, 1), "later_seconds": round(later, 3)}


def main():
    models = list(ops.examples())
    parser = _results.parser(__file__, __doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=["Llama-3.1-8B", "Qwen3.5-4B", "Qwen3-30B-A3B"])
    args = parser.parse_args()
    _results.save(args.output, rows=_results.shown(measure(name) for name in args.models))


if __name__ == "__main__":
    main()
