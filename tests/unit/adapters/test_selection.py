"""Which modules a configuration names, and which key of a pattern each takes, against peft's own answers."""

import itertools
import time

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from peft.utils.other import get_pattern_key

from sglang_xpu.adapters.options import DEFAULT, Options
from sglang_xpu.adapters.patterns import Patterns
from sglang_xpu.adapters.selection import DEFAULT_MODULES, Selection

MODULES = [
    "lm_head",
    "model.embed_tokens",
    "model.per_layer_model_projection",
    "model.visual.blocks.1.attn.q_proj",
    "model.layers.0.mlp.experts.1.up_proj",
    *(f"model.layers.{layer}.{leaf}" for layer in (0, 1, 11) for leaf in ("self_attn.q_proj", "mlp.up_proj")),
]


@pytest.mark.parametrize("targets", [["q_proj", "up_proj", "embed_tokens", "per_layer_model_projection"], MODULES[:6]])
def test_layers_count_as_in_peft(targets):
    for layers, pattern in itertools.product((1, [0], [1, 11]), (None, "layers", ["blocks", "experts"])):
        config = peft.LoraConfig(target_modules=targets, layers_to_transform=layers, layers_pattern=pattern)
        ours = Selection(config.to_dict(), "llama")
        assert [ours.has(name) for name in MODULES] == [bool(check_target_module_exists(config, x)) for x in MODULES]


def test_all_linear_leaves_out_the_vocabulary():
    assert list(filter(Selection({"target_modules": "all-linear"}, "llama").has, MODULES)) == MODULES[2:]


def test_the_defaults_are_peft_s():
    assert (peft.LoraConfig.r, peft.LoraConfig.lora_alpha) == (DEFAULT, DEFAULT)
    for model_type, modules in DEFAULT_MODULES.items():
        assert list(modules) == list(TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[model_type])


KEYS = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "^"]),
    st.lists(st.sampled_from(["a", "1", ".", ".", r"\.", r"\d", ".*"]), min_size=1, max_size=4).map("".join),
    st.sampled_from(["", "", "$"]),
)


@settings(max_examples=100)
@given(st.lists(KEYS, max_size=8, unique=True))
def test_the_first_key_that_matches_wins_as_in_peft(keys):
    patterns = Patterns(keys)
    for name in "a", "a.1", "aa1", "1.a.1", "a.1.a", "a.11", "a1.a":
        assert (patterns.first(name) or name) == get_pattern_key(keys, name)


def test_a_key_for_every_module_takes_linear_time():
    def seconds(count):
        names = [f"model.layers.{number // 8}.mlp.experts.{number % 8}.up_proj" for number in range(count)]
        config = {"peft_type": "LORA", "target_modules": names, "rank_pattern": dict.fromkeys(names, 1)}
        factor, start = torch.ones(1, 1), time.process_time()
        options = Options(config, "llama")
        assert all(options.selection.has(name) and options.update(name, factor, factor).scale == 8 for name in names)
        return time.process_time() - start

    assert seconds(6144) < 48 * seconds(384)  # 16 times the keys, where quadratic time would be 256 times
