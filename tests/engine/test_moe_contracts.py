"""What no Qwen3-MoE request reaches, called as SGLang calls it and held against SGLang's own torch code."""

import pytest

from tests.harness import in_child


def _route(device):
    import torch
    from sglang.srt.layers.moe import topk

    hidden, logits, bias = (torch.randn(shape).to(device) for shape in ((5, 4), (5, 24), (24,)))
    for renormalize, scale in (True, 2.5), (False, None):
        options = {"correction_bias": bias, "scoring_func": "sigmoid"}
        scaling = {"routed_scaling_factor": scale, "apply_routed_scaling_factor_on_output": True}
        weights, routes = topk.fused_topk(hidden, logits, 3, renormalize, **options, **scaling)
        right, right_routes = topk.fused_topk_torch_native(hidden, logits, 3, renormalize, **options)
        torch.testing.assert_close(
            torch.zeros_like(logits).scatter(1, routes.long(), weights).cpu(),
            torch.zeros_like(logits).scatter(1, right_routes, right * (scale or 1)).cpu(),
        )
    with pytest.raises(NotImplementedError, match="--disable-shared-experts-fusion"):
        topk.fused_topk(hidden, logits, 3, True, scoring_func="sigmoid", num_fused_shared_experts=1)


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
@pytest.mark.parametrize("check", [_route, _align], ids=["sigmoid routing", "the align and the token map"])
def test_we_answer_as_sglang_does(check, device):
    in_child(check, device)


def test_the_router_is_a_choice_of_lora_target():
    assert in_child(_parse) == ["gate", "down_proj"]
