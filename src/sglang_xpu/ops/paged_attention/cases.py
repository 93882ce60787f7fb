"""Inputs for attention over the KV cache."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.core.cases import Case, Cases, Maker, Work
from sglang_xpu.ops.core.comparison import TOLERANCE, usual_bounds
from sglang_xpu.ops.core.spec import BF16, FP16, FP32
from sglang_xpu.ops.core.tiles import cdiv, next_power_of_2
from sglang_xpu.ops.paged_attention import reference
from sglang_xpu.ops.paged_attention.kernels import sdpa
from sglang_xpu.ops.paged_attention.layout import Batch, Cache, Mask
from sglang_xpu.ops.paged_attention.spec import E4M3, E5M2, PagedAttention

Layer = PagedAttention
Sizes = Sequence[int]

SPARE_PAGES = 3  # page 0 and two more belong to no request


def _pool(make: Maker, layer: Layer, size: int, slots: int, unused: Tensor) -> Tensor:
    """Returns a pool of keys or values. Its `unused` slots hold NaN, as they may after earlier requests or padding."""
    dtype = layer.cache_dtype or layer.dtype
    if dtype.itemsize > 1:
        pool = make.normal(slots, layer.kv_heads, size, dtype=dtype)
        pool[unused] = torch.nan
        return pool
    values = torch.randn(slots, layer.kv_heads, size, generator=make.generator)
    values[unused] = torch.nan
    return make.put(values.to(dtype).view(torch.uint8)).view(dtype)  # recorded as integers, so it must match exactly


def _paged(make: Maker, layer: Layer, new: Sizes, cached: Sizes, wide: bool) -> tuple[Cache, Batch, Tensor]:
    """Returns a cache with shuffled pages, the batch, and the new tokens' slots.

    A `wide` page table is that of a draft tree's branches: it is int64, and ignores the page size.
    """
    lengths, page_size = (
        [count + before for count, before in zip(new, cached, strict=True)],
        1 if wide else layer.page_size,
    )
    pages, width = [cdiv(length, page_size) for length in lengths], max(lengths) + 1
    order = 1 + torch.randperm(sum(pages) + SPARE_PAGES - 1, generator=make.generator)

    def slots_in(chosen: Tensor) -> Tensor:
        return (chosen[:, None] * page_size + torch.arange(page_size)).flatten()

    owned = [slots_in(own)[:length] for own, length in zip(order[: sum(pages)].split(pages), lengths, strict=True)]
    table, firsts = torch.zeros(len(new) * width, dtype=torch.int64), range((len(new) - 1) * width, -1, -width)
    for first, own in zip(firsts, owned, strict=True):
        table[first : first + len(own)] = own
    slots = torch.cat([own[before:] for own, before in zip(owned, cached, strict=True)])

    mapping = slots_in(torch.cat([order[:1] * 0, order.flip(0)]))
    unused = torch.ones(len(mapping), dtype=torch.bool)
    for own, before in zip(owned, cached, strict=True):
        left = max(before - layer.reach + 1, 0) if layer.reach else 0  # these have left the window, and are freed
        unused[mapping[own[left:]] if layer.mapped else own[left:]] = False
        mapping[own[:left]] = 0
    pool = functools.partial(_pool, make, layer, slots=len(unused), unused=unused.nonzero()[:, 0])
    keys = pool(layer.head_size)
    values = keys[..., : layer.value_size] if layer.cache == "latent" else pool(layer.value_size)
    scales = (0.7, 0.7 if layer.cache == "latent" else 1.9) if keys.itemsize == 1 else ()
    cache = Cache(keys, values, make.put(mapping) if layer.mapped else None, *scales)
    table = make.put(table if wide else table.int())
    where = make.ints(firsts, torch.int64), make.ints(cached, torch.int64), max(cached)
    starts = make.ints([0, *itertools.accumulate(new)])
    return cache, Batch(table, *where, starts, tuple(new), scattered=wide), make.put(slots)


def _new(make: Maker, layer: Layer, tokens: int, apart: bool = False) -> dict[str, Any]:
    """Returns q, k and v as views of one projection's output. With `apart`, there are gaps between their heads."""
    shapes = (layer.heads, layer.head_size), (layer.kv_heads, layer.head_size), (layer.kv_heads, layer.value_size)
    if apart:
        q, k, v = (make.normal(tokens, heads, size + 1)[..., 1:] for heads, size in shapes)
    else:
        widths = [heads * size for heads, size in shapes]
        parts = make.normal(tokens, sum(widths)).split(widths, dim=1)
        q, k, v = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
    if layer.cap:
        q[:, 1::2] *= next_power_of_2(int(layer.cap) // 16)  # so that the soft cap changes these heads' scores
    sinks = layer.sinks and make.normal(layer.heads, dtype=layer.sinks, std=3.0)
    return {"layer": layer, "q": q, "k": k, "v": v, "scale": 2 * layer.head_size**-0.5, "sinks": sinks}


def _mask(make: Maker, layer: Layer, kind: str, new: Sizes, cached: Sizes) -> Mask:
    """Returns a "tree" mask, in which token t is the child of token (t - 1) // 2, or a bidirectional "span" mask."""
    matrices, positions = [], []
    for count, before in zip(new, cached, strict=True):
        sees = torch.eye(count) if kind == "tree" else torch.ones(count, count).tril()
        if kind == "tree":
            for token in range(1, count):
                sees[token] += sees[(token - 1) // 2]
        else:
            sees[1:-1, 1:-1] = 1
        matrices.append(torch.cat([torch.zeros(count, before), sees], dim=1).flatten())
        positions.append(before + sees.sum(1).long() - 1)
    starts = make.ints([0, *itertools.accumulate(map(len, matrices))][:-1], torch.int64)
    placed = make.put(torch.cat(positions)) if kind == "tree" and layer.reach else None
    return Mask(make.put(torch.cat(matrices).to(torch.uint8)), starts, placed)


def build_extend(
    make: Maker, layer: Layer, new: Sizes, cached: Sizes, mask: str = "", stored: bool = False, apart: bool = False
) -> dict[str, Any]:
    """Builds a prefill or a verify step. With `stored`, the cache already holds the new tokens."""
    cache, batch, _ = _paged(make, layer, new, cached, wide=False)
    arguments = _new(make, layer, sum(new), apart) | {"cache": cache, "batch": batch}
    if stored or layer.cache == "shared":
        arguments |= {"k": None, "v": None}
    return arguments | {"mask": _mask(make, layer, mask, new, cached) if mask else None}


def build_decode(make: Maker, layer: Layer, cached: Sizes, wide: bool = False, longest: int = 0) -> dict[str, Any]:
    """Builds a decode step. `longest` overrides the batch's bound on its lengths, as a captured graph does."""
    cache, batch, slots = _paged(make, layer, [1] * len(cached), cached, wide)
    batch = batch._replace(starts=None, counts=(), longest=longest or batch.longest)
    arguments = _new(make, layer, len(cached)) | {"cache": cache, "batch": batch, "slots": slots}
    return arguments | {"k": None, "v": None} if layer.cache == "shared" else arguments


def build_prompt(make: Maker, layer: Layer, new: Sizes, apart: bool = False) -> dict[str, Any]:
    zeros = make.ints([0] * len(new), torch.int64)
    batch = Batch(zeros, zeros, zeros, 0, make.ints([0, *itertools.accumulate(new)]), tuple(new))
    return _new(make, layer, sum(new), apart) | {"batch": batch}


def build_store(make: Maker, layer: Layer, tokens: int, apart: bool = False) -> dict[str, Any]:
    """Builds a store. The keys range from below an 8-bit cache's smallest value to beyond its largest.

    The values' scale is a power of two, so that some of them lie halfway between two codes.
    """
    cache, _, slots = _paged(make, layer, [tokens], [0], wide=False)
    new = _new(make, layer, tokens, apart)
    if cache.keys.itemsize == 1:
        new["k"].mul_(make.put(2.0 ** (torch.arange(layer.head_size) * 5 % 36 - 20.0)))
        cache = cache if layer.cache == "latent" else cache._replace(v_scale=2.0)
    return {"layer": layer, "k": new["k"], "v": new["v"], "cache": cache, "slots": slots}


def _with_every_code(build: Any, make: Maker, layer: Layer, **batch: Any) -> dict[str, Any]:
    """Builds a case whose outputs each show one code (bit pattern) of an 8-bit cache.

    Each column of a request's cached values holds a single code, and attention averages it only with zeros.
    """
    given = build(make, layer, **batch)
    cache, paged, width = given["cache"], given["batch"], layer.kv_heads * layer.value_size
    if make.device.type == "meta":
        return given
    for name in "q", "k", "v":
        if given[name] is not None:
            given[name].zero_()
    for request, (first, count) in enumerate(zip(paged.firsts.tolist(), paged.cached.tolist(), strict=True)):
        codes = ((request * width + torch.arange(width)) % 256).to(torch.uint8)
        codes[~codes.view(cache.values.dtype).float().isfinite()] = 0
        slots = paged.table[first : first + count].long()
        slots = slots if cache.mapping is None else cache.mapping[slots]
        cache.values.view(torch.uint8)[slots] = codes.view(layer.kv_heads, -1).to(make.device)
    return given | {"cache": cache._replace(v_scale=cache.k_scale)}  # so that the largest code fits in float16


def _every_code(build: Any, layer: Layer, new: int = 0) -> list[Case]:
    """Returns the case with every code, if the cache has 8 bits. Each request has `new` tokens, or 0 to decode."""
    if layer.cache_dtype not in (E4M3, E5M2):
        return []
    requests = cdiv(256, layer.kv_heads * layer.value_size)
    batch = {"cached": (3,) * requests} | ({"new": (new,) * requests, "stored": layer.invariant} if new else {})
    built = _case(functools.partial(_with_every_code, build), _with_short_window(layer), **batch)
    return [dataclasses.replace(built, label=f"{built.label} every code")]


def _with_short_window(layer: Layer) -> Layer:
    """Returns the layer with a window that a short case exceeds. It selects the same kernels."""
    return dataclasses.replace(layer, window=min(layer.window, 21), chunk=min(layer.chunk, 24))


def _case(build: Any, layer: Layer, **batch: Any) -> Case:
    """Returns a case that is named after its batch, and after the layer's fields that differ from their defaults."""
    unusual = {f.name: getattr(layer, f.name) for f in dataclasses.fields(layer)[1:]}
    unusual = {name: value for name, value in unusual.items() if value != getattr(Layer, name, ...)}
    words = (
        f"{name}={str(value).replace(' ', '').removeprefix('torch.')}" for name, value in (unusual | batch).items()
    )
    return Case(" ".join(words), layer.dtype, lambda make: build(make, layer, **batch))


_PLAIN = Layer(FP16, 4, 2, 64, 64, page_size=64)
_ODD = Layer(FP32, 3, 1, 20, 12, page_size=16)
_WINDOW = Layer(BF16, 2, 1, 128, 128, mapped=True, window=21, cap=2.0, sinks=BF16, page_size=16)
_CHUNK = Layer(FP32, 2, 2, 80, 80, mapped=True, chunk=24, page_size=16)
_LATENT = Layer(BF16, 20, 1, 576, 512, cache="latent", page_size=16)
_EIGHT_BITS = Layer(BF16, 2, 1, 192, 128, cache_dtype=E4M3, page_size=32)
_SHARED = Layer(FP16, 2, 1, 256, 256, cache="shared", cache_dtype=E5M2, window=30, page_size=16)
_ENCODER = Layer(FP32, 2, 2, 32, 32, causal=False, window=19, page_size=48)
_SINKS = Layer(FP32, 2, 1, 32, 32, sinks=FP32, page_size=64)
_SEVEN = Layer(BF16, 7, 1, 96, 96, page_size=64)  # as in Qwen2, the heads of a group do not fill a tile
_ELEVEN = Layer(FP16, 11, 1, 32, 32, sinks=FP16, page_size=16)  # two programs share its group unequally
_GATHERED = (  # pages that are too short for block loads
    dataclasses.replace(_WINDOW, page_size=1),
    dataclasses.replace(_EIGHT_BITS, page_size=8),
)


def _beyond_a_page(layer: Layer, keys: int) -> int:
    """Returns at least `keys`, and enough that the keys in a short window lie on two pages."""
    return max(keys, layer.page_size + 11)


def _short_and_long(build: Any, layer: Layer, short: dict[str, Any], long: dict[str, Any]) -> list[Case]:
    """Returns one case that exceeds a short window, and one with enough keys to split."""
    if not layer.reach:
        return [_case(build, layer, **long)]
    long_window = dataclasses.replace(layer, window=layer.window and 600, chunk=layer.chunk and 600)
    return [
        _case(build, _with_short_window(layer), **short),
        *([_case(build, long_window, **long)] if layer.reach > 256 else []),
    ]


def decode_checked(layer: Layer) -> list[Case]:
    if layer.cache == "none" or not layer.causal:
        return []
    cases = _short_and_long(build_decode, layer, {"cached": (_beyond_a_page(layer, 50), 2)}, {"cached": (520, 2)})
    cases += _every_code(build_decode, layer)
    if layer.invariant and layer.reach:  # such a layer launches the merge kernel however short its window is
        cases.append(_case(build_decode, _with_short_window(layer), cached=(300,)))
    return (
        [*cases, _case(build_decode, _with_short_window(layer), cached=(30,), wide=True)] if layer.branches else cases
    )


def verify_checked(layer: Layer) -> list[Case]:
    if layer.cache == "none" or not layer.drafts:
        return []
    batch = {"new": (layer.drafts,) * 2, "cached": (_beyond_a_page(layer, 35), 2)}
    cases = [_case(build_extend, _with_short_window(layer), **batch, **kind) for kind in ({}, {"mask": "tree"})]
    return cases + _every_code(build_extend, layer, new=layer.drafts)


def _for_sdpa(build: Any, layer: Layer, **batch: Any) -> list[Case]:
    """Returns a prefill that is long enough for torch's SDPA, on a device where that serves the layer."""
    needed = device.present() and sdpa.serves(layer)
    return [_case(build, _with_short_window(layer), new=(200,), **batch)] if needed else []


def prefill_checked(layer: Layer) -> list[Case]:
    if layer.cache == "none":
        return []
    batch = {"new": (20, 1), "cached": (_beyond_a_page(layer, 35), 0), "stored": layer.invariant}
    kinds = [{}, {"mask": "span"}] if layer.spans else [{}]
    cases = [_case(build_extend, _with_short_window(layer), **batch, **kind) for kind in kinds]
    if not layer.causal and not layer.invariant:  # no decode case reaches the merge
        long_window = dataclasses.replace(layer, window=layer.window and 600)
        cases.append(_case(build_extend, long_window, new=(2,), cached=(520,)))
    return cases + _every_code(build_extend, layer, new=2) + _for_sdpa(build_extend, layer, cached=(35,))


def prompt_checked(layer: Layer) -> list[Case]:
    used = layer.cache == "none" or (layer.cache == "own" and not layer.invariant)
    return (
        [_case(build_prompt, _with_short_window(layer), new=(70, 1)), *_for_sdpa(build_prompt, layer)] if used else []
    )


def store_checked(layer: Layer) -> list[Case]:
    return [_case(build_store, layer, tokens=5)] if layer.cache in ("own", "latent") else []


def decode_timed(layer: Layer) -> list[Case]:
    sizes = ((8192,), (1024,) * 8) if decode_checked(layer) else ()
    return [_case(build_decode, layer, cached=cached) for cached in sizes]


def verify_timed(layer: Layer) -> list[Case]:
    return [_case(build_extend, layer, new=(layer.drafts,) * 4, cached=(8192,) * 4)] if verify_checked(layer) else []


def prefill_timed(layer: Layer) -> list[Case]:
    if layer.cache == "none":
        return []
    return [_case(build_extend, layer, new=(1024,), cached=(4096,), stored=layer.invariant)]


def bounds(
    layer: Layer, q: Tensor, k: Tensor | None, v: Tensor | None, cache: Cache, batch: Batch, **others: Any
) -> Tensor | None:
    """Tightens the bounds for an 8-bit cache, whose codes differ widely in magnitude.

    Each result is also held to a tolerance relative to its own sum of weight * |value|.
    """
    if cache.values.itemsize > 1:
        return None
    batch = batch._replace(counts=batch.counts or [1] * len(q))
    rest = batch, others["scale"], others["sinks"], others.get("mask")
    positive = cache._replace(values=(cache.values.view(torch.uint8) & 127).view(cache.values.dtype))
    magnitudes = reference.extend(layer, q, k, v if v is None else v.abs(), positive, *rest).float()
    usual = usual_bounds(reference.extend(layer, q, k, v, cache, *rest), TOLERANCE[q.dtype])
    return usual.minimum(TOLERANCE[q.dtype] * magnitudes + torch.finfo(q.dtype).tiny)


def work(layer: Layer, q: Tensor, batch: Batch, cache: Cache | None = None, **_: Any) -> Work:
    size = layer.head_size + layer.value_size
    stored = layer.kv_heads * (layer.head_size if layer.cache == "latent" else size)
    pairs = keys = 0
    for count, before in zip(batch.counts or [1] * len(q), batch.cached.tolist(), strict=True):
        seen = before + (count + 1) / 2 if layer.causal else before + count
        pairs += int(count * min(seen, layer.reach or seen))
        keys += min(before, layer.reach or before) + count
    moved = keys * stored * (cache.keys if cache else q).itemsize + len(q) * layer.heads * size * q.itemsize
    return Work(moved, 2 * pairs * layer.heads * size)


def store_work(k: Tensor, v: Tensor, **_: Any) -> Work:
    return Work(2 * (k.nbytes + v.nbytes))


DECODE = Cases(
    PagedAttention,
    edge_cases=[
        *(
            _case(build_decode, layer, cached=(0, 47, 24))
            for layer in (_ODD, _WINDOW, _CHUNK, _EIGHT_BITS, _SHARED, _ELEVEN, *_GATHERED)
        ),
        _case(build_decode, _PLAIN, cached=(0, 64, 79)),
        _case(build_decode, _SEVEN, cached=(513,)),
        _case(build_decode, _LATENT, cached=(19,)),
        _case(build_decode, _SINKS, cached=(530, 3), wide=True, longest=700),
        _case(build_decode, dataclasses.replace(_SINKS, invariant=True), cached=(520,)),
        *(each for layer in (_EIGHT_BITS, _SHARED) for each in _every_code(build_decode, layer)),
    ],
    checked=decode_checked,
    timed=decode_timed,
    decoding=decode_timed,
    work=work,
)

VERIFY = Cases(
    PagedAttention,
    edge_cases=[
        _case(build_extend, dataclasses.replace(_PLAIN, drafts=4), new=(4, 4), cached=(0, 69)),
        _case(build_extend, dataclasses.replace(_SEVEN, drafts=3), new=(3, 2), cached=(62, 1)),
        _case(build_extend, dataclasses.replace(_SINKS, drafts=3), new=(3,), cached=(515,), mask="tree"),
        _case(build_extend, dataclasses.replace(_WINDOW, drafts=19), new=(19,), cached=(40,), mask="tree"),
        _case(build_extend, dataclasses.replace(_CHUNK, drafts=7), new=(7, 7), cached=(22, 5), mask="tree"),
        _case(build_extend, dataclasses.replace(_SHARED, drafts=5), new=(5,), cached=(33,), mask="tree"),
    ],
    checked=verify_checked,
    timed=verify_timed,
    work=work,
)

PREFILL = Cases(
    PagedAttention,
    edge_cases=[
        _case(build_extend, _PLAIN, new=(70, 1, 0), cached=(69, 16, 4)),
        *(_case(build_extend, layer, new=(23,), cached=(30,)) for layer in (_SEVEN, _ELEVEN, *_GATHERED)),
        _case(build_extend, _ODD, new=(9, 2), cached=(0, 33), apart=True),
        *(_case(build_extend, layer, new=(35,), cached=(41,)) for layer in (_WINDOW, _CHUNK, _SHARED, _ENCODER)),
        *(_case(build_extend, layer, new=(4,), cached=(20,)) for layer in (_LATENT, _EIGHT_BITS)),
        *(_case(build_extend, layer, new=(30, 4), cached=(5, 0), mask="span") for layer in (_SINKS, _WINDOW)),
        _case(build_extend, _SINKS, new=(2,), cached=(520,)),
        _case(build_extend, _SINKS, new=(21, 3), cached=(19, 0), stored=True),
        _case(build_extend, dataclasses.replace(_PLAIN, window=21), new=(30, 4), cached=(70, 3), mask="span"),
        *_every_code(build_extend, _EIGHT_BITS, new=2),
    ],
    checked=prefill_checked,
    timed=prefill_timed,
    work=work,
)

PROMPT = Cases(
    PagedAttention,
    edge_cases=[
        _case(build_prompt, _PLAIN, new=(70, 1, 0)),
        _case(build_prompt, _ODD, new=(9, 20), apart=True),
        *(_case(build_prompt, layer, new=(70, 3)) for layer in (_WINDOW, _ENCODER)),
        _case(build_prompt, Layer(BF16, 1, 1, 192, 128, causal=False), new=(35,)),
    ],
    checked=prompt_checked,
    timed=lambda layer: [_case(build_prompt, layer, new=(2048,))] if prompt_checked(layer) else [],
    work=work,
)

STORE = Cases(
    PagedAttention,
    edge_cases=[
        *(_case(build_store, layer, tokens=21) for layer in (_PLAIN, _WINDOW, _LATENT, _EIGHT_BITS)),
        _case(build_store, dataclasses.replace(_ODD, cache_dtype=BF16), tokens=5, apart=True),
        _case(build_store, Layer(FP32, 9, 9, 256, 256, cache_dtype=E5M2), tokens=3),
        _case(build_store, Layer(FP32, 1, 1, 256, 256, cache_dtype=E4M3), tokens=30),
    ],
    checked=store_checked,
    timed=lambda layer: [_case(build_store, layer, tokens=2048)] if store_checked(layer) else [],
    work=store_work,
)
