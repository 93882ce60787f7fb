"""One check for each LoRA feature. Any of them can run on any engine from `launch`, after any other."""

import contextlib
import types

from tests.harness import TOLERANCE, models, reference, serve

SLOTS = 3
CHUNK = 16
PAGE = 64  # the prefix cache keeps whole pages, and none is larger than this
OVERLAP = {"enable_lora_overlap_loading": True, "max_host_loras": 2 * SLOTS}

# Of different ranks, modules and layers, so that whatever one leaves in a slot would show in the next.
ADAPTERS = {
    "wide": {"r": 16, "target_modules": [*models.LINEAR, "embed_tokens", "lm_head"]},
    "narrow": {"r": 3, "lora_alpha": 12},
    "sparse": {"r": 8, "lora_alpha": 48, "target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    "words": {"r": 4, "target_modules": ["embed_tokens", "lm_head"]},
}


@contextlib.contextmanager
def launch(backend, **options):
    model = models.llama()
    adapters = {name: models.adapter(model, seed, **config) for seed, (name, config) in enumerate(ADAPTERS.items())}
    with serve(model, adapters=adapters, lora_backend=backend, max_device_loras=SLOTS, **options) as engine:
        yield engine
        if backend == "xpu":
            assert any(name.startswith("lora") for name in engine.since_launch().ops)


def right(engine, names, prompts=None, new_tokens=2, **options):
    prompts = prompts or [reference.prompt(4 + row, seed=row) for row in range(len(names))]
    result = engine.compare(names, prompts, new_tokens, **options)
    assert result.error < TOLERANCE, result
    assert not any(names) or result.effect > 2 * TOLERANCE, result
    return [output["meta_info"] for output in result.outputs]


def resident(engine):
    def names(scheduler):
        manager = scheduler.tp_worker.model_runner.lora_manager
        return {manager.lora_refs[uid].lora_name for uid in manager.memory_pool.uid_to_buffer_id if uid}

    return engine.in_workers(names)[0]


def touch(engine, *names):
    for name in names:
        right(engine, [name], new_tokens=1)


def mixed_batch(engine):
    right(engine, ["wide", None, "narrow", "wide"])


def embedding_layers(engine):
    """lm_head sees every row of a prefill when the prompt is scored, and only each request's last when it is not."""
    right(engine, ["words", None, "wide"])
    right(engine, [None, "wide", "words"], score_prompt=False, new_tokens=1)


def load_and_unload(engine):
    """A name that is used again means the new adapter, also to the prefix cache."""
    for seed, config in [(10, ADAPTERS["wide"]), (11, ADAPTERS["sparse"])]:
        folder = models.adapter(engine.model, seed, **config)
        assert engine.load_lora_adapter("guest", folder).success
        right(engine, ["guest"], [reference.prompt(PAGE + 1)], adapters={"guest": folder}, score_prompt=False)
        assert engine.unload_lora_adapter("guest").success
        assert "guest" not in resident(engine)


def pinning(engine):
    folder = models.adapter(engine.model, 12, r=5)
    assert engine.load_lora_adapter("pinned", folder, pinned=True).success
    right(engine, ["pinned"], adapters={"pinned": folder}, new_tokens=1)
    right(engine, ["wide", "narrow", "sparse"], new_tokens=1)
    assert "pinned" in resident(engine)
    right(engine, ["pinned"], adapters={"pinned": folder}, new_tokens=1)
    assert engine.unload_lora_adapter("pinned").success


def eviction(engine, policy="lru"):
    """The base model keeps one of the three slots. Needs a pool that no request has used."""
    touch(engine, "wide", "narrow", "wide", "sparse")
    assert resident(engine) == {"sparse", "wide" if policy == "lru" else "narrow"}


def slot_reuse(engine):
    """Each slot goes from an adapter with every module at the pool's rank to one with few."""
    folder = models.adapter(engine.model, 13, **ADAPTERS["wide"])
    assert engine.load_lora_adapter("twin", folder).success
    right(engine, ["wide", "twin"], adapters={"twin": folder}, new_tokens=1)
    right(engine, ["sparse", "narrow", "words"])
    assert resident(engine) == {"sparse", "narrow", "words"}
    right(engine, [None, "sparse"])
    assert engine.unload_lora_adapter("twin").success


def radix_cache(engine):
    prompt = reference.prompt(PAGE, seed=20)
    right(engine, ["wide"], [prompt], new_tokens=1)
    again = right(engine, ["wide", "narrow", None], [[*prompt, 7]] * 3, new_tokens=1, score_prompt=False)
    assert [info["cached_tokens"] for info in again] == [len(prompt), 0, 0]


def chunked_prefill(engine):
    before = engine.log.count("Prefill batch")
    right(engine, ["wide", "narrow"], [reference.prompt(CHUNK + 5, seed) for seed in (21, 22)], new_tokens=1)
    assert engine.log.count("Prefill batch") - before >= 3


def overlap_loading(engine):
    """Five models for three slots, so that some load while others decode. None should be loaded over and over."""
    engine.in_workers(_slow_copies)
    right(engine, ["wide", "narrow", None, "sparse", "words"], new_tokens=3)
    assert 2 <= engine.in_workers(_restore_copies)[0] <= 10


def _slow_copies(scheduler):
    """No copy is done when the loader first asks, as on a busy GPU."""
    loader = scheduler.lora_overlap_loader
    real, events = loader.device_module, []

    class Event(real.Event):
        def query(self):
            if self in events:
                return super().query()
            events.append(self)
            assert len(events) < 50, "the adapters keep evicting each other"
            return False

    loader.device_module = types.SimpleNamespace(Event=Event, current_stream=real.current_stream, events=events)


def _restore_copies(scheduler):
    loader = scheduler.lora_overlap_loader
    copies, loader.device_module = len(loader.device_module.events), scheduler.device_module
    return copies


def decode_graphs(engine):
    """The graphs were captured with no adapter. A batch of three is padded to four."""
    for names in (["wide", "narrow", "sparse"], ["words", None], [None]):
        with engine.recording() as ran:
            right(engine, names)
        assert ran.replays
