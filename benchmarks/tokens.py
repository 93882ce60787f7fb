"""Times a whole decode step of four models in int4, with and without adapters, and with SGLang's kernels.

python -m benchmarks.tokens

An engine takes all of the GPU's memory, unless --cache is given. The setups with SGLang's kernels keep our
sampler, norms and rope. Each model's name is appended to the output file's name.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

from benchmarks import _qwen3_5, _results
from sglang_xpu import integration
from sglang_xpu.bench import checkpoints, shapes, tokens
from sglang_xpu.bench.batches import Load
from sglang_xpu.bench.limits import measure_limits
from sglang_xpu.bench.tokens import Setup

CONTEXT = 32768
LOADS = sorted([*tokens.LOADS, Load(4, 1024)], key=lambda load: (load.context, load.requests))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
INT4 = {"quantization": "int4"}  # gives the same layout as GPTQ above
THEIRS = "quant=sglang,experts=sglang,paged_attention=sglang"


def as_gptq(model):
    """Returns a copy of the model's folder that is marked as GPTQ, which SGLang's own quant methods can load."""
    config, folder = json.loads((model / "config.json").read_text()), model.with_name(f"{model.name}-gptq")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": GPTQ}))
    return str(folder)


def ours(name, model, weights="int4"):
    return [Setup(f"{name}, {weights}", str(model), INT4 if weights == "int4" else {}, count) for count in (0, 4)]


def llama(folder, layers):
    name, model = shapes.LLAMA_8B.name, checkpoints.write_model(folder, shapes.LLAMA_8B, layers or 32, CONTEXT)
    marlin = Setup(f"{name}, Marlin and SGLang's attention", as_gptq(model), providers=THEIRS)
    return [*ours(name, model), marlin, *ours(name, model, "16 bits")]


def moe(folder, layers):
    name, model = shapes.QWEN3_MOE.name, checkpoints.write_model(folder, shapes.QWEN3_MOE, layers or 48, CONTEXT)
    label, triton = f"{name}, SGLang's Triton experts and attention", {"quantization": "moe_wna16"}
    return [*ours(name, model), Setup(label, as_gptq(model), triton, providers=THEIRS)]


def hybrid(folder, layers):
    return ours("Qwen3.5-27B", _qwen3_5.write(folder, _qwen3_5.LARGE, layers or 64))


def hybrid_moe(folder, layers):
    return ours("Qwen3.5-35B-A3B", _qwen3_5.write(folder, _qwen3_5.MOE, layers or 40))


MODELS = {"llama": llama, "moe": moe, "hybrid": hybrid, "hybrid_moe": hybrid_moe}


def setups(folder, name, layers, cache):
    capped = {"max_total_tokens": cache, "max_running_requests": 32, "mem_fraction_static": 0.97} if cache else {}
    return [dataclasses.replace(setup, flags=setup.flags | capped) for setup in MODELS[name](folder / name, layers)]


def main():
    parser = _results.parser(__file__, __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, help="how many layers to keep: a multiple of 4, and at least 12")
    parser.add_argument("--cache", type=int, help="the size of each engine's KV cache, in tokens")
    parser.add_argument("--side-by-side", type=int, default=1, help="how many engines run at once; needs --cache")
    args = parser.parse_args()
    integration.activate()
    limits = measure_limits()
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            chosen = setups(Path(scratch), name, args.layers, args.cache)
            measured = tokens.measure(chosen, limits, LOADS, side_by_side=args.side_by_side)
            rows = _results.shown(map(dataclasses.asdict, measured))
        output = args.output.with_stem(f"{args.output.stem}_{name}")
        _results.save(output, **dataclasses.asdict(limits), layers=args.layers, rows=rows)


if __name__ == "__main__":
    main()
