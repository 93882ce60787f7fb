"""Builds the per-step metadata that our attention kernels need about a batch.

The kernels read SGLang's page table, `req_to_token`, in place. So a step needs only two numbers per request: where its
row of the table starts, and how many tokens it has cached. It needs no list of slots, for any window or page size.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.paged_attention.layout import Batch, Mask


@dataclass
class Step:
    """One step's metadata, which takes the place of SGLang's `ForwardMetadata`.

    The last three fields have SGLang's names, because its models set them to let an image's tokens see each other.
    """

    batch: Batch
    speculative: bool = False  # a verify or draft-extend step, in which each request has only a few new tokens
    tree: Mask | None = None  # the attention mask of a tree of draft tokens
    branch_starts: Tensor | None = None  # in a draft model's decode step, SGLang's `kv_indptr` for the tree's branches
    branch_offset: int = 0  # the index in `batch.table` from which `branch_starts` counts
    encoder: Batch | None = None  # for cross attention: one decode request per new token, over the encoder's keys
    has_encoder: Tensor | None = None  # bool [tokens, 1]; None if every request has encoder input
    custom_mask: Tensor | None = None
    mask_indptr: Tensor | None = None
    custom_mask_sliding_layers_only: bool = False

    def image_mask(self, windowed: bool) -> Mask | None:
        """Returns the mask that lets an image's tokens attend to each other, if the model set one for such a layer."""
        if self.custom_mask is None or self.mask_indptr is None:
            return None
        if self.custom_mask_sliding_layers_only and not windowed:
            return None
        return Mask(self.custom_mask.to(torch.uint8), self.mask_indptr[:-1].long())

    def branch_batch(self) -> Batch:
        """Returns one request per branch. This runs in the forward pass, so that every graph replay repeats it.

        A branch's slots are not whole pages: a window cuts their start, and in a tree they leave the request's row.
        """
        assert self.branch_starts is not None
        bounds = self.branch_starts.long()
        firsts, cached = bounds[:-1] + self.branch_offset, (bounds.diff() - 1).clamp_(min=0)
        return Batch(self.batch.table, firsts, cached, self.batch.longest, scattered=True)


def _mask_starts(cached: Tensor, width: int, out: Tensor | None = None) -> Tensor:
    """Returns where each request's [width, cached + width] matrix starts in the flat tree mask."""
    sizes = (cached + width) * width
    return torch.sub(sizes.cumsum(0), sizes, out=out)


class StepBuilder:
    """Makes a `Step` from SGLang's `ForwardBatch`. `width` is the number of new tokens that every request has."""

    def __init__(self, req_to_token: Tensor) -> None:
        self.table = req_to_token.view(-1)
        self.row_stride, self.longest = req_to_token.stride(0), req_to_token.shape[1]
        self._starts_cache: dict[tuple[int, int], Tensor] = {}

    def _uniform_starts(self, requests: int, width: int) -> Tensor:
        if (requests, width) not in self._starts_cache:
            starts = torch.arange(0, (requests + 1) * width, width, dtype=torch.int32, device=self.table.device)
            self._starts_cache[requests, width] = starts
        return self._starts_cache[requests, width]

    def _firsts(self, batch: Any) -> Tensor:
        """Returns each request's first decoder entry in the flat page table. An encoder's entries come before it."""
        rows = batch.req_pool_indices.long() * self.row_stride
        return rows if batch.encoder_lens is None else rows + batch.encoder_lens

    def add_encoder(self, step: Step, batch: Any) -> None:
        """Fills in the fields for cross attention. Decode reads `cached` + 1 keys, so `cached` is the length - 1."""
        rows, lengths = batch.req_pool_indices.long() * self.row_stride, batch.encoder_lens.long()
        if step.batch.starts is not None:
            repeats, tokens = step.batch.starts.diff(), sum(step.batch.counts)
            rows, lengths = (x.repeat_interleave(repeats, output_size=tokens) for x in (rows, lengths))
        step.encoder = Batch(self.table, rows, (lengths - 1).clamp_(min=0), max(batch.encoder_lens_cpu))
        step.has_encoder = None if all(batch.encoder_lens_cpu) else lengths[:, None] > 0

    def decode(self, batch: Any) -> Step:
        lengths = batch.seq_lens_cpu
        on_host = lengths is not None and batch.spec_info is None and batch.batch_size
        longest = int(lengths.max()) if on_host else self.longest
        return Step(Batch(self.table, self._firsts(batch), batch.seq_lens.long() - 1, longest))

    def branches(self, draft: Any) -> Step:
        """Builds a draft model's decode step. Its branches have no rows in the page table, so SGLang lists their slots.

        That list is a view that may be unaligned, so the kernel gets the whole buffer behind it, and an offset.
        """
        slots = draft.kv_indices
        whole = slots.as_strided((slots.untyped_storage().nbytes() // slots.itemsize,), (1,), 0)
        bounds = draft.kv_indptr
        placeholder = Batch(whole, bounds, bounds, self.longest)  # `branch_batch` computes the real lengths
        return Step(placeholder, branch_starts=bounds, branch_offset=slots.storage_offset())

    def verify(self, batch: Any, width: int) -> Step:
        requests, cached = len(batch.req_pool_indices), batch.seq_lens.to(torch.int64, copy=True)
        starts, counts = self._uniform_starts(requests, width), (width,) * requests
        tree = batch.spec_info.custom_mask
        mask = None if tree is None else Mask(tree.view(torch.uint8), _mask_starts(cached, width))
        firsts = self._firsts(batch)
        return Step(Batch(self.table, firsts, cached, self.longest, starts, counts), speculative=True, tree=mask)

    def extend(self, batch: Any) -> Step:
        speculative = batch.forward_mode.is_draft_extend_v2()
        prefix_lens, counts = batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
        if counts is None and speculative:
            counts = (len(batch.input_ids) // batch.batch_size,) * batch.batch_size
        elif counts is None:
            counts = batch.extend_seq_lens.tolist()
        starts = F.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        longest = self.longest if speculative or prefix_lens is None else max(prefix_lens, default=0)
        cached = batch.extend_prefix_lens.to(torch.int64, copy=True)
        return Step(Batch(self.table, self._firsts(batch), cached, longest, starts, counts), speculative)

    def reserve(self, requests: int) -> None:
        """Allocates the five static buffers that `for_graph` fills and graphs read."""
        self._buffers = [torch.zeros(requests, dtype=torch.int64, device=self.table.device) for _ in range(5)]

    def for_graph(self, batch: Any, new_in_seq_lens: Tensor | int, width: int = 0, tree: Tensor | None = None) -> Step:
        """Refills the static buffers. `seq_lens` less `new_in_seq_lens` is the cached length. Decode has `width` 0."""
        requests = batch.batch_size
        firsts, cached, mask_starts, encoder_firsts, encoder_cached = (buffer[:requests] for buffer in self._buffers)
        torch.mul(batch.req_pool_indices[:requests], self.row_stride, out=firsts)
        torch.sub(batch.seq_lens[:requests], new_in_seq_lens, out=cached)
        if batch.encoder_lens is not None:  # SGLang replays a graph only if every request has encoder input
            encoder_firsts.copy_(firsts)
            torch.sub(batch.encoder_lens[:requests], 1, out=encoder_cached).clamp_(min=0)
            firsts += batch.encoder_lens[:requests]
            encoder = Batch(self.table, encoder_firsts, encoder_cached, self.longest)
            return Step(Batch(self.table, firsts, cached, self.longest), encoder=encoder)
        if not width:
            return Step(Batch(self.table, firsts, cached, self.longest))
        cached.clamp_(min=0)  # a padding request has a length of 1, which `new_in_seq_lens` may exceed
        starts, counts = self._uniform_starts(requests, width), (width,) * requests
        mask = None if tree is None else Mask(tree, _mask_starts(cached, width, mask_starts))
        return Step(Batch(self.table, firsts, cached, self.longest, starts, counts), speculative=True, tree=mask)
