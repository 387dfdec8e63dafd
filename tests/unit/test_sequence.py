"""What ``ulysses`` and ``ring`` show, and the kernels that they call."""

from types import SimpleNamespace

import pytest
import torch
from support.sequence import Attention, Block
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from surgery import apply_passes, report, undo
from surgery.local import attention as kernels


def test_print_and_report_show_where():
    model = nn.Sequential(nn.Linear(8, 8), Block(Attention()))
    before = str(model)
    (entry,) = report(apply_passes(model, ["ulysses"])).passes
    assert "(attention): Attention(\n      Reshard(ulysses" in str(model)
    assert (
        "all-to-all" in entry.matched["1.attention"] and "shards the sequence" in entry.matched["1.forward"]
    )
    assert str(undo(model)) == before
    with pytest.raises(ValueError, match=r"(?s)matched nothing.*entry="):
        apply_passes(nn.Linear(1, 1), ["ulysses"])


@pytest.mark.parametrize(
    ("usable", "capability", "expected"),
    [
        ({"cudnn", "flash"}, (9, 0), "cudnn"),
        ({"cudnn", "flash"}, (8, 0), "flash"),
        ({"flash"}, (9, 0), "flash"),
        (set(), (9, 0), "efficient"),
    ],
)
def test_the_fastest_cuda_kernel_is_called_with_valid_shapes(usable, capability, expected, monkeypatch):
    """On meta tensors, which check the arguments but compute nothing."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: "cudnn" in usable)
    monkeypatch.setattr(
        torch.backends.cuda,
        "can_use_flash_attention",
        lambda operands: "flash" in usable and operands.attn_mask is None,
    )
    kernel = kernels.fused_kernel(SimpleNamespace(device=torch.device("cuda"), dtype=torch.half), None)
    q, k = (torch.empty(2, 3, tokens, 8, dtype=torch.half, device="meta") for tokens in (21, 10))
    for mask in None, torch.empty(2, 1, 1, 10, dtype=torch.bool, device="meta"):
        with AttentionOperators() as seen:
            out, lse = kernel.forward(q, k, k, mask, False, 1.0)
            grads = kernel.backward(out, q, k, k, out, lse, mask, False, 1.0)
        assert [t.shape for t in (out, lse, *grads)] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]
        name = "efficient" if expected == "flash" and mask is not None else expected
        assert seen.names == [f"{name}_attention", f"{name}_attention_backward"]


class AttentionOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in (name := func.overloadpacket.__name__):
            self.names.append(name.removeprefix("_scaled_dot_product_"))
        return func(*args, **(kwargs or {}))
