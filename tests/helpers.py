"""Comparing a rewritten model with the untouched one."""

import copy

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import surgery
from surgery.rewrite.history import all_steps


def rank():
    return dist.get_rank()


def device_type():
    """What ``--device`` names."""
    return torch.get_default_device().type


def main_tensor(out):
    while not isinstance(out, torch.Tensor):
        out = out.parameters if hasattr(out, "logvar") else out[0]
    return out


def assert_same(actual, expected, tolerance=1e-4, floor=1e-30):
    """Equal to within a share of the expected tensor's largest magnitude."""
    assert type(actual) is torch.Tensor, type(actual)
    scale = max(expected.abs().max().item(), floor) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def outputs_and_gradients(model, inputs, method="forward", **kwargs):
    model.zero_grad()
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    out = main_tensor((model if method == "forward" else getattr(model, method))(*inputs, **kwargs))
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(out)
    (out * weights).sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters()} | dict(enumerate(x.grad for x in inputs))
    grads = {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in grads.items()}
    return out.detach(), {name: grad for name, grad in grads.items() if grad is not None}


def assert_same_run(actual, expected, tolerance=1e-4):
    (out, grads), (expected_out, expected_grads) = actual, expected
    assert_same(out, expected_out, tolerance)
    assert grads.keys() == expected_grads.keys()
    floor = 1e-2 * max(grad.abs().max().item() for grad in expected_grads.values())
    for name, grad in expected_grads.items():
        assert_same(grads[name], grad, 20 * tolerance, floor)


def apply_to_any_size(model, passes, **options):
    """``apply_passes``, where ``strict`` refuses a gather but lets an input be too small to shard."""
    surgery.apply_passes(model, passes, **options)
    for _, step in all_steps(model):
        step.report.strict = False
    return model


def check_passes(model, passes, *inputs, method="forward", kwargs=None, tolerance=1e-4, **options):
    """Apply ``passes``, strictly by default, and compare outputs, gradients and buffers with a copy's."""
    reference, kwargs = copy.deepcopy(model), kwargs or {}
    apply_to_any_size(model, passes, **{"strict": True, **options})
    runs = []
    for module in model, reference:
        torch.manual_seed(1)
        runs.append(outputs_and_gradients(module, inputs, method, **kwargs))
    assert_same_run(*runs, tolerance)
    for buffer, expected in zip(model.buffers(), reference.buffers()):
        assert_same(buffer, expected, tolerance)
    return reference


class Flops(TorchDispatchMode):
    """Counts the convolution, matmul and attention arithmetic that this rank really does."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        if func.overloadpacket is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.total += 4 * args[0].numel() * args[1].size(-2)
        elif func.overloadpacket in flop_registry:
            self.total += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=out)
        return out


def inferred(function, *args, **kwargs):
    with torch.no_grad():
        return main_tensor(function(*args, **kwargs))


def counted(function, *args, **kwargs):
    with Flops() as flops:
        return inferred(function, *args, **kwargs), flops.total


class Net(torch.nn.Module):
    """A convolution, then ``function(x, *modules)``."""

    def __init__(self, function, *modules, channels=4):
        super().__init__()
        self.conv = torch.nn.Conv3d(channels, channels, 3, padding=1)
        self.function, self.more = function, torch.nn.ModuleList(modules)

    def forward(self, x):
        return self.function(self.conv(x), *self.more)
