"""The right answer: transformers with peft, in float32 on the CPU."""

import dataclasses
import functools
import random

import torch


@dataclasses.dataclass
class Comparison:
    errors: list[float]  # for each request, the largest difference of a logprob from the reference's
    effects: list[float]  # for each request with an adapter, the most that it moves a logprob of the reference
    outputs: list[dict] = dataclasses.field(repr=False)

    @property
    def error(self):
        return torch.tensor(self.errors).max().item()  # unlike Python's max, this keeps a NaN

    @property
    def effect(self):
        return min(self.effects)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 250), k=length)


def load_network(model, adapter=None):
    import peft
    import transformers

    architecture = transformers.AutoConfig.from_pretrained(model).architectures[0]
    network = getattr(transformers, architecture).from_pretrained(model, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(network, adapter, torch_device="cpu") if adapter else network).eval()


@torch.no_grad()
def _distributions(network, ids):
    ids = torch.tensor([ids])
    return network(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0].log_softmax(-1)


def _score(network, ids):
    return _distributions(network, ids)[range(len(ids) - 1), ids[1:]]


def distributions(model, adapter, ids):
    """[tokens, vocabulary]: the logprobs of what follows each token."""
    return _distributions(load_network(model, adapter), ids)


def logprobs(model, adapter, ids):
    """The logprob of each token after the first."""
    return _score(load_network(model, adapter), ids)


def compare(model, adapters, prompts, outputs):
    load = functools.cache(functools.partial(load_network, model))
    errors, effects = [], []
    for adapter, ids, output in zip(adapters, prompts, outputs, strict=True):
        info = output["meta_info"]
        rows = info["input_token_logprobs"][1:] + info["output_token_logprobs"]
        served = torch.tensor([float("nan") if row[0] is None else row[0] for row in rows])
        tokens = [*ids, *output["output_ids"]]
        right = _score(load(adapter), tokens)[-len(served) :]
        errors.append((served - right).abs().max().item())
        if adapter:
            effects.append((_score(load(None), tokens)[-len(served) :] - right).abs().max().item())
    return Comparison(errors, effects, outputs)
