"""The graphs that `bench` and `tune` time."""

from unittest import mock

import pytest
import torch

from sglang_xpu.providers import timing


def test_a_call_that_fails_in_its_capture_leaves_the_device_usable(device):
    count = torch.zeros(1, device=device)
    with pytest.raises(MemoryError):
        timing.captured(mock.Mock(side_effect=[None, MemoryError]))  # the first call comes before the capture
    replay = timing.captured(lambda: count.add_(1))
    replay()
    assert count.item() == 2
