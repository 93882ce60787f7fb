"""What no Qwen3-MoE request reaches, called as SGLang calls it and held against SGLang's own torch code."""

import pytest

from tests.harness import in_child


def _align(device):
    import torch
    from sglang.srt.lora import lora_moe_runners
    from sglang.srt.lora.backend import base_backend
    from sglang.srt.plugins import load_plugins

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    starts, slots, ranks = ints(0, 40, 40, 47, 140), ints(2, 1, 0, 2), ints(0, 8, 4, 4)
    routes = torch.randint(5, (140, 2), dtype=torch.int32).to(device)

    def run():
        enabled, mapping = base_backend._compute_moe_lora_info(140, starts, ranks, slots, None, None, 93)
        info = lora_moe_runners.LoRAInfo(*[None] * 4, starts, slots, ranks, enabled, mapping, 8, 5)
        return [x.tolist() for x in (enabled, mapping, *lora_moe_runners._compute_lora_alignment(routes, info))]

    theirs, unhooked = run(), lora_moe_runners._compute_lora_alignment
    load_plugins()
    assert lora_moe_runners._compute_lora_alignment is not unhooked
    lora_moe_runners._naive_moe_lora_align_block_size = torch.searchsorted = None
    assert run() == theirs


def _parse():
    import argparse

    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser.parse_args(["--model-path", "m", "--lora-target-modules", "gate", "down_proj"]).lora_target_modules


@pytest.mark.simulator
def test_the_align_and_the_token_map_answer_as_sglang_s_do(device):
    in_child(_align, device)


def test_the_router_is_a_choice_of_lora_target():
    assert in_child(_parse) == ["gate", "down_proj"]
