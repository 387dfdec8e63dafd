"""``chunk_tokens`` on the device, which must not be waited for to see that the weights are as they were."""

import copy

import pytest
import standin
from helpers import assert_same
from stacks import assert_same_gradients
from support.chunk_tokens import CHUNKED, Tiny, batch

from surgery import apply_passes


@pytest.mark.ranks(2)
def test_chunks_make_no_blocking_copy():
    reference = Tiny().to("npu")
    model = apply_passes(copy.deepcopy(reference), ["ulysses", CHUNKED], strict=True)
    inputs = [x.to("npu") for x in batch()]
    for _ in range(2):
        with standin.counting() as counts:
            (loss := model(*inputs)[0]).backward()
        (expected := reference(*inputs)[0]).backward()
    assert_same(loss.detach(), expected.detach())
    assert_same_gradients(model, reference)
    assert not counts.blocking_copies, counts
