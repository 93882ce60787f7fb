"""The audit sees exactly the elements that a loader writes, however it reaches them."""

import contextlib
import weakref

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from sglang_xpu.weights.checkpoint.audit import Audit

SHAPE = (4, 6, 8)
BOXES = st.tuples(*(st.slices(size).filter(lambda part: (part.step or 1) > 0) for size in SHAPE))


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.lists(BOXES, max_size=3), BOXES)
def test_a_part_counts_as_filled_only_if_each_of_its_elements_was_written(boxes, asked):
    audit, parameter = Audit(), torch.zeros(SHAPE)
    target = audit.add_target("weight", parameter)
    for number, box in enumerate(boxes):
        source = audit.add_source(str(number), torch.full_like(parameter[box], number + 1))
        with audit.watching():
            parameter[box].transpose(0, 2).copy_(source.transpose(0, 2))
    if parameter[asked].numel():
        assert set(target.coverage.of(target.meta[asked]).flat) == set(parameter[asked].flatten().tolist())


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_tensor_is_followed_through_what_is_computed_from_it_and_is_not_kept(mode):
    audit, parameter = Audit(), torch.zeros(2, 4)
    target, tensor = audit.add_target("weight", parameter), audit.add_source("stored", torch.ones(4, 2).half())
    with mode(), audit.watching():
        parameter.copy_(tensor.t().contiguous().to(torch.float32).reshape(2, 4) + 1)
    alive = weakref.ref(tensor.untyped_storage())
    del tensor
    assert audit.sources[0].target is target and target.cells().all() and alive() is None
