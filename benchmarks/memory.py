"""Default memory settings on a GPU that is held to 12 and to 24 GiB, under a full load: python -m benchmarks.memory"""

import itertools
import random
import tempfile
from pathlib import Path

from benchmarks import _results
from benchmarks._engine import Engine
from sglang_xpu.bench import checkpoints, shapes

LAYERS = {12: 12, 24: 32}  # of Llama-3.1-8B's shape in 16 bits, by the card's GiB
ADAPTERS = ["a", "b", "c", "d"]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 16, "ignore_eos": True}


def start(folder, card):
    model = checkpoints.write_model(folder / f"model-{card}", shapes.LLAMA_8B, LAYERS[card], context=131072)
    adapter = checkpoints.write_adapter(folder / f"adapter-{card}", shapes.LLAMA_8B, LAYERS[card], rank=16)
    options = {"model_path": str(model), "load_format": "dummy", "skip_tokenizer_init": True, "grammar_backend": "none"}
    options |= {"lora_paths": [f"{name}={adapter}" for name in ADAPTERS], "log_level": "info"}
    return Engine(options | {"cuda_graph_backend_prefill": "disabled"}, RIG_MEMORY_GIB=str(card))  # as on an XPU


def loads():
    """Long prompts that overflow the cache, and then more requests than may run. All ask for every logprob."""
    chance = random.Random(0)
    for lengths in [chance.randrange(4000, 16000) for _ in range(8)], [chance.randrange(1, 200) for _ in range(400)]:
        yield {
            "input_ids": [chance.choices(range(2, 30000), k=length) for length in lengths],
            "lora_path": list(itertools.islice(itertools.cycle([*ADAPTERS, None]), len(lengths))),
            "sampling_params": SAMPLED,
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": 2,
        }


def rows(folder):
    engines, requests = {card: start(folder, card) for card in LAYERS}, list(loads())
    for request, engine in itertools.product(requests, engines.values()):
        engine.submit(**request)
    for card, engine in engines.items():
        answers = [engine.answer() for _ in requests]
        engine.stop()
        counts = {
            "sent": sum(len(each["input_ids"]) for each in requests),
            "answered": sum(a["whole"] for a in answers),
        }
        memory = {name: answers[0]["memory"][name] for name in ("weight", "kvcache", "token_capacity")}
        yield {"card_gib": card, "layers": LAYERS[card]} | memory | counts


if __name__ == "__main__":
    output = _results.parser(__file__, __doc__).parse_args().output
    with tempfile.TemporaryDirectory() as scratch:
        _results.save(output, rows=_results.shown(rows(Path(scratch))))
