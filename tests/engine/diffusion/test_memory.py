"""Autocast, offload and releasing memory. Where SGLang alone goes wrong, the test shows that too."""

import gc
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.harness import DEVICE, EngineError

OFF = {"SGLANG_XPU_DISABLE": "1"}


class Transfers(TorchFunctionMode):
    """Counts asynchronous copies between the GPU and host memory that is not pinned."""

    unpinned = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in (torch.Tensor.to, torch.Tensor.copy_):
            source = args[0] if function is torch.Tensor.to else args[1]
            asynchronous = kwargs.get("non_blocking") or any(argument is True for argument in args)
            if asynchronous and source.device.type != result.device.type:
                self.unpinned += not (source.is_cpu and source.is_pinned())
        return result


def loaded(**arguments):
    from tests.engine.diffusion import tiny

    server_args, original = tiny.start(**arguments), tiny.reference()
    return server_args, tiny.in_sglang(original), lambda model: tiny.error(original, model)


def places(model):
    return {tensor.device.type for tensor in (*model.parameters(), *model.buffers())}


def autocast_in_the_decoder():
    from sglang.multimodal_gen.runtime.models.vaes.minimax_h3_video_vae.vae_vit import ViT3DDecoder

    from tests.engine.diffusion import tiny

    tiny.start()
    decoder, seen = ViT3DDecoder(num_layers=1, heads=1, rope_dim_ratio=0.75).eval().to(DEVICE), []
    for layer in decoder.x_embedder, decoder.transformer_blocks[0].ff, decoder.proj_out:
        layer.register_forward_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled(DEVICE)))
    with torch.autocast(DEVICE, torch.float16):
        decoder(torch.randn(1, 16, 1, 2, 2, device=DEVICE))
    return seen


@pytest.mark.simulator
def test_the_decoder_s_projections_are_outside_autocast(runtime):
    assert runtime(autocast_in_the_decoder) == [False, True, False]
    assert runtime(autocast_in_the_decoder, env=OFF) == [True, True, True]


def offload_under_budget(budget_bytes):
    from sglang.multimodal_gen.runtime.managers.memory_managers.host_memory_budget import HostPinBudget

    server_args, model, error = loaded(attention_backend="torch_sdpa")
    budget = HostPinBudget(budget_bytes, reserve_bytes=0)
    with Transfers() as transfers:
        model.configure_layerwise_offload(server_args, pin_budget=budget)
        for manager in model.layerwise_offload_managers:
            for layer in range(manager.num_layers):
                manager.prefetch_layer(layer)
    stores = [
        store
        for manager in model.layerwise_offload_managers
        for layer in manager._consolidated_cpu_weights.values()
        for store in layer.values()
    ]
    pooled = sum(1 << (store.nbytes - 1).bit_length() for store in stores if store.is_pinned())
    found = SimpleNamespace(pooled=pooled, booked=budget.committed_bytes, unpinned=transfers.unpinned)
    found.error = error(model)
    del model, stores, manager, layer
    gc.collect()
    found.left_booked = budget.committed_bytes
    return found


def test_offload_pins_no_more_than_its_budget(runtime):
    """A block of the small model is 380 KiB, for which torch's pool pins 512."""
    budget = 800 << 10
    found = runtime(offload_under_budget, budget)
    assert budget / 2 < found.pooled == found.booked <= budget
    assert found.unpinned == found.left_booked == 0 and found.error < 0.01


@pytest.mark.simulator
def test_sglang_alone_pins_more(runtime):
    budget = 800 << 10
    found = runtime(offload_under_budget, budget, env=OFF)
    assert found.pooled > budget and found.unpinned


def there_and_back(dtype):
    from sglang.multimodal_gen.runtime.managers.memory_managers import component_manager, component_residency_strategies

    from tests.engine.diffusion import tiny

    tiny.start()
    module, strategy = torch.nn.Linear(512, 512), component_residency_strategies.ComponentOffloadStrategy()
    before, use = module.weight.detach().clone(), component_manager.ComponentUse("stage", "part", target_dtype=dtype)
    if dtype:  # the use runs on copies in this type, and the originals must leave the GPU first
        strategy.keep_load_dtype = True
        module.to(DEVICE)
    with Transfers() as transfers:
        strategy.prepare_for_use(module, use, None)
        assert places(module) == {DEVICE} and module.weight.dtype == (dtype or torch.float32)
        strategy.finish_use(module, use, None)
    assert places(module) == {"cpu"} and torch.equal(module.weight, before)
    return transfers.unpinned


def test_a_whole_component_moves_synchronously(runtime):
    assert runtime(there_and_back, None) == runtime(there_and_back, torch.float16) == 0


@pytest.mark.simulator
def test_sglang_alone_does_not_wait_for_it(runtime):
    assert runtime(there_and_back, None, env=OFF)


def sleep_and_wake(fail=False):
    from sglang.multimodal_gen.runtime.managers.memory_managers.memory_occupation_controller import (
        MemoryOccupationController,
    )

    _, model, error = loaded()
    other = torch.nn.Linear(4, 4).to(DEVICE)
    controller = MemoryOccupationController(SimpleNamespace(modules={"transformer": model, "vae": other}), 0, False)
    if fail:
        other.to = lambda where: 1 / 0 if where == "cpu" else None
        with pytest.raises(ZeroDivisionError):
            controller.release_memory_occupation()
        return places(model), controller.is_sleeping()
    controller.release_memory_occupation()
    asleep = places(model) | places(other)
    controller.resume_memory_occupation()
    return asleep, places(model) | places(other), error(model)


def test_releasing_memory(runtime):
    asleep, awake, error = runtime(sleep_and_wake)
    assert (asleep, awake) == ({"cpu"}, {DEVICE}) and error < 0.01


def test_a_failed_release_puts_everything_back(runtime):
    assert runtime(sleep_and_wake, True) == ({DEVICE}, False)


@pytest.mark.simulator
def test_sglang_alone_cannot_release(runtime):
    with pytest.raises(EngineError, match="failed to move modules"):
        runtime(sleep_and_wake, env=OFF)


def placement(arguments):
    from sglang.multimodal_gen.configs.pipeline_configs.minimax_h3 import MiniMaxH3PipelineConfig

    from tests.engine.diffusion import tiny

    return tiny.start(pipeline_config=MiniMaxH3PipelineConfig(), **arguments).layerwise_offload_components


@pytest.mark.simulator
def test_layerwise_offload_is_chosen_for_h3_on_a_small_card(runtime):
    assert {"dit", "text_encoder", "vae"} <= set(runtime(placement, {}))
    assert runtime(placement, {"layerwise_offload_components": ["text_encoder"]}) == ["text_encoder"]
    assert not runtime(placement, {}, env=OFF)


@pytest.mark.simulator
def test_the_device_s_capability_needs_no_wheel(runtime):
    def capability():
        from sglang.multimodal_gen.runtime.platforms import current_platform

        from tests.engine.diffusion import tiny

        tiny.start()
        return tuple(current_platform.get_device_capability())

    assert runtime(capability) == (20, 1)
