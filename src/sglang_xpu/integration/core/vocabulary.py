"""Finds the weights of a model that have a row for each token: its LM heads and its embeddings."""

import collections

from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel
from torch import Tensor
from torch.nn import Embedding, Module

from sglang_xpu.weights.plan import TOWERS

Holders = dict[str, Module]  # the modules that share one weight, by name. A tied model has two names for it.


def weights(model: Module) -> dict[Tensor, Holders]:
    """Returns the weights of the language model's heads and embeddings, with their holders."""
    found: dict[Tensor, Holders] = collections.defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        weight = getattr(module, "weight", None) if isinstance(module, VocabParallelEmbedding | Embedding) else None
        if weight is not None and not TOWERS.search(name):
            found[weight][name] = module
    return found


def heads(model: Module) -> list[Tensor]:
    """Returns the weights that compute logits. Gemma and Cohere build no head, and use the embedding."""
    every = weights(model)
    found = [weight for weight, holders in every.items() if any(is_head(*holder) for holder in holders.items())]
    has_head = any(is_head(*named) for named in model.named_modules(remove_duplicate=False))
    if has_head or not get_parallel().pp_group.is_last_rank:
        return found
    return [weight for weight, holders in every.items() if any("embed_tokens" in name.split(".") for name in holders)]


def is_head(name: str, module: Module) -> bool:
    return isinstance(module, ParallelLMHead) or "lm_head" in name.split(".")
