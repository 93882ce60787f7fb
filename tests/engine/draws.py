"""Sampled requests, and what transformers says that they should have drawn."""

import functools

import torch

from sglang_xpu.ops.sampling import reference as sampling
from tests.harness import TOLERANCE, reference

# In the order of the op's arguments.
DEFAULTS = {"temperature": 1.0, "top_k": 1 << 30, "top_p": 1.0, "min_p": 0.0, "sampling_seed": 0}

_network = functools.cache(reference.load_network)


def generate(engine, prompts, settings, new_tokens, **options):
    settings = [{"max_new_tokens": new_tokens, "ignore_eos": True} | each for each in settings]
    return engine.generate(input_ids=prompts, sampling_params=settings, **options)


@torch.no_grad()
def logits(model, prompt, output):
    """[new tokens, vocabulary]: those from which each token of the output was to be drawn."""
    ids = torch.tensor([prompt + output["output_ids"][:-1]])
    return _network(model)(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, len(prompt) - 1 :]


def distribution(logits, temperature=1.0, top_k=1 << 30, top_p=1.0, min_p=0.0):
    """One row's probabilities under SGLang's joint filters. It shares no code with the op."""
    probabilities = (logits.double() / temperature).softmax(-1).tolist()
    kept, before = torch.zeros(len(logits), dtype=torch.float64), 0.0
    for token in sorted(range(len(logits)), key=lambda token: -probabilities[token])[:top_k]:
        if before <= top_p and probabilities[token] >= min_p * max(probabilities):
            kept[token] = probabilities[token]
        before += probabilities[token]
    return kept / kept.sum()


def departures(model, prompts, settings, outputs):
    """How many tokens are not those that their seeds draw from transformers' logits.

    The engine's logits are a little off, so a token also counts if raising its logit by that much would make it win.
    """
    count = 0
    for prompt, given, output in zip(prompts, settings, outputs, strict=True):
        rows, tokens = logits(model, prompt, output), torch.tensor(output["output_ids"])
        given = {"top_k": 1} if given.get("temperature") == 0 else given
        request = [torch.tensor([value]) for value in (DEFAULTS | given).values()]
        positions = len(prompt) - 1 + torch.arange(len(rows))
        raised = rows + TOLERANCE * torch.nn.functional.one_hot(tokens, rows.shape[1])
        exact, near = (sampling.draw(each, *request, positions) for each in (rows, raised))
        count += int(((tokens != exact) & (tokens != near)).sum())
    return count
