"""Second derivatives, torch's transforms and threads: the one-device result, or an error of our own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, inferred, rank
from stacks import assert_same_gradients
from torch.autograd import forward_ad

from examples import compare, every_pass, example
from surgery import apply_passes

pytestmark = pytest.mark.ranks(2)


@every_pass
def test_a_gradient_penalty(name):
    def step(module):
        leaf = x.clone().requires_grad_()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (grad,) = torch.autograd.grad(module(leaf).square().sum(), leaf, create_graph=True)
            grad.square().sum().backward()

    model, reference, x = example(name)
    apply_passes(model, [name])
    step(reference)
    if name in ("vae_tile", "pipeline_parallel", "ring"):
        with pytest.raises(RuntimeError, match=f"{name} has no second derivatives"):
            step(model)
    else:
        step(model)
        assert_same_gradients(model, reference)


@every_pass
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_are_refused(name):
    model, reference, x = example(name)
    apply_passes(model, [name])
    with pytest.raises(RuntimeError, match="under forward-mode AD"), forward_ad.dual_level():
        model(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match=r"under a torch\.func transform"):
        torch.vmap(model)(x[None])
    with pytest.raises(RuntimeError, match=r"under torch\.jit\.trace"):
        torch.jit.trace(lambda x: model(x), x)
    compare(model, reference, x)


@every_pass
def test_threads_that_take_turns_in_one_order(name):
    model, reference, x = example(name)
    apply_passes(model, [name])
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread in first, second, first:
            assert_same(thread.submit(inferred, model, x).result(), inferred(reference, x))


def test_threads_that_come_in_another_order_on_each_rank():
    (first, reference, x), (second, *_) = example("ulysses"), example("ulysses")
    models = [apply_passes(model, ["ulysses"]) for model in (first, second)]
    for model in models:
        inferred(model, x)
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(RuntimeError, match=r"(?s)different models.*Threads"):
            thread.submit(inferred, models[rank()], x).result()
        with pytest.raises(RuntimeError, match=r"(?s)argument 0.*Threads"):
            thread.submit(inferred, first, x + rank()).result()
    compare(first, reference, x)


def test_a_call_while_another_thread_may_go_backward():
    model, reference, x = example("ulysses")
    out = apply_passes(model, ["ulysses"])(x)
    dropped = [model(x)]
    dropped.append(dropped)  # only the collector can free it
    del dropped
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(RuntimeError, match="may still go backward"):
            thread.submit(model, x).result()
        out.sum().backward()
        assert_same(thread.submit(model, x).result().detach(), reference(x).detach())
