"""A whole token of an 8B model for one request, beside a peer: python -m benchmarks.whole_token --peer CHECKOUT

The peer is a checkout of this plugin that leaves attention and sampling to SGLang, and has no graphs by default. Its
src/ must hold its own .dist-info, for the entry points.
"""

import random
import statistics
import tempfile
from pathlib import Path

from benchmarks import _results
from benchmarks._engine import Engine
from sglang_xpu.bench import checkpoints, shapes

SHORT, LONG, NEW, WAVES = 1024, 32768, 64, 5
# Four engines share the GPU, so the cache is set by hand. No flag here changes which kernels run.
SHARED = {"load_format": "dummy", "skip_tokenizer_init": True, "grammar_backend": "none", "mem_fraction_static": 0.98}
SHARED |= {"chunked_prefill_size": 2048, "max_running_requests": 4, "cuda_graph_backend_prefill": "disabled"}
SHARED |= {"json_model_override_args": '{"tie_word_embeddings": true}'}  # 1 GiB less, and the same work for a token
SETUPS = (  # who, mode, flags, contexts
    ("ours", "default", {}, (SHORT, LONG)),
    ("ours", "eager", {"cuda_graph_backend_decode": "disabled"}, (SHORT,)),
    ("peer", "default", {}, (SHORT,)),
    ("peer", "graph", {"cuda_graph_backend_decode": "full"}, (SHORT, LONG)),
)
INT4 = "ours", "int4", {"quantization": "int4"}, (SHORT,)


def request(context, new):
    prompt = random.Random(context).choices(range(2, 200), k=context)
    return {"input_ids": [prompt], "sampling_params": {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}}


def token_ms(engine, context):
    """Both requests find their prompt in the radix cache, so they differ only in their decode steps."""
    engine.submit(**request(context, 2))
    short = engine.answer()["seconds"]
    engine.submit(**request(context, 2 + NEW))
    return (engine.answer()["seconds"] - short) / NEW * 1e3


def timed(model, engines, setups):
    for engine, (_, _, flags, contexts) in zip(engines, setups, strict=True):
        engine.submit(**SHARED, **flags, model_path=str(model), max_total_tokens=sum(contexts) + 512, log_level="info")
    measures = [(engine, who, mode, n) for engine, (who, mode, _, ns) in zip(engines, setups, strict=True) for n in ns]
    try:
        for engine, _, _, context in measures:  # a long prompt fills the pipe, so all engines must be starting by now
            engine.submit(**request(context, 8))
        for engine, *_ in measures:
            engine.answer()
        waves = [[token_ms(engine, context) for engine, _, _, context in measures] for _ in range(WAVES)]
    finally:
        for engine in engines:
            engine.stop()
    for (_, who, mode, context), times in zip(measures, zip(*waves, strict=True), strict=True):
        spread = {"token_ms": statistics.median(times), "least_ms": min(times), "most_ms": max(times)}
        yield {"who": who, "mode": mode, "context": context} | spread


def rows(folder, peer):
    """A fifth engine would not fit beside the others, so the int4 one comes after them."""
    model = checkpoints.write_model(folder / "model", shapes.LLAMA_8B, layers=32, context=131072)
    engines, last = [Engine(checkout=peer if who == "peer" else None) for who, *_ in SETUPS], Engine()
    yield from timed(model, engines, SETUPS)
    for engine in engines:
        engine.process.wait()
    yield from timed(model, [last], [INT4])


if __name__ == "__main__":
    parser = _results.parser(__file__, __doc__)
    parser.add_argument("--peer", type=Path, required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        _results.save(args.output, rows=_results.shown(rows(Path(scratch), args.peer.resolve())))
