"""Measures SmolLM2-135M-Instruct's loss after our load-time quantisation, and after auto-round's. It runs on the CPU.

python -m benchmarks.perplexity
"""

import hashlib
import importlib.metadata
import json
import platform
from pydoc_data.topics import topics

import torch
import transformers
from auto_round import AutoRound

from benchmarks import _results
from sglang_xpu.cli.demo.rounding import round_layer, round_weights
from sglang_xpu.cli.demo.tour import MODEL
from sglang_xpu.weights.readers import rounding

WINDOWS, LENGTH = 8, 512


def windows(tokenizer):
    """Returns evenly spaced windows of tokens from Python's language reference."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))  # topics overlap
    ids = torch.tensor(tokenizer.encode("\n\n".join(" ".join(part.split()) for part in paragraphs), verbose=False))
    return ids.unfold(0, LENGTH, len(ids) // WINDOWS)[:WINDOWS].contiguous()


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def ours(code):
    round_weights(net := load(), code, torch.bfloat16)
    return net


def head_alone(scheme):
    """Rounds only the head. This model ties it to the embedding, which therefore changes too."""
    round_layer((net := load()).lm_head, scheme, torch.bfloat16)
    return net


def auto_round(tokenizer):
    """Quantises without calibration data, at our group sizes: 64 where a layer's 576 inputs do not divide by 128."""
    net = load()
    wide = {name: {"group_size": 128} for name, _ in net.named_modules() if name.endswith("down_proj")}
    scheme = {"scheme": "W4A16", "group_size": 64, "sym": True, "layer_config": wide}
    scheme |= {"iters": 0, "disable_opt_rtn": True}
    on_cpu = {"device_map": "cpu", "amp": False, "low_cpu_mem_usage": False, "enable_torch_compile": False}
    return AutoRound(net, tokenizer=tokenizer, **scheme, **on_cpu).quantize()[0].float()


@torch.no_grad()
def losses(net, text):
    return [round(net(input_ids=ids[None], labels=ids[None], use_cache=False).loss.item(), 5) for ids in text]


def main():
    output = _results.parser(__file__, __doc__).parse_args().output
    text = windows(tokenizer := transformers.AutoTokenizer.from_pretrained(MODEL))
    found = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "auto-round")}
    found |= {"python": platform.python_version(), "text": hashlib.sha256(text.numpy()).hexdigest()[:12]}
    found["losses"] = {
        "bfloat16": losses(load(), text),
        "head": losses(head_alone(rounding.HEAD), text),
        "head in fp8": losses(head_alone(rounding.plan("fp8").default), text),
        "fp8": losses(ours("fp8"), text),
        "int4": losses(ours("int4"), text),
        "nearest": losses(auto_round(tokenizer), text),
    }
    output.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
