"""Samplers that call a model once for each branch of guidance, and models for them."""

import copy

import torch
from helpers import Flops, assert_same

from surgery import apply_passes, report


def guided(model, seed, steps=5, branches=2, call=None):
    """One request. ``call(model, latents, prompt, step, branch)`` makes a call."""
    generator = torch.Generator("cpu").manual_seed(seed)
    latents, *prompts = (
        torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())
        for shape in [(1, 8, 5), *[(1, 1, 5)] * branches]
    )
    call = call or (lambda model, latents, prompt, *_: model(latents, prompt))
    for step in range(steps):
        guesses = [call(model, latents, prompt, step, branch) for branch, prompt in enumerate(prompts)]
        latents = latents - 0.05 * (4 * guesses[0] - 3 * sum(guesses[1:]))
    return latents


def outcome(request, model):
    try:
        return request(model)
    except ZeroDivisionError as error:
        return error


@torch.no_grad()
def check_requests(model, passes, requests, reference=None, **options):
    """Compare each request with the untouched model's. Returns this rank's share of the last one's work."""
    reference = reference or copy.deepcopy(model)
    apply_passes(model, passes, **options)
    for request in requests:
        with Flops() as everything:
            expected = outcome(request, reference)
        with Flops() as mine:
            actual = outcome(request, model)
        if isinstance(expected, Exception):
            assert isinstance(actual, type(expected))
        else:
            assert_same(actual, expected)
    return mine.total / max(everything.total, 1)


def reasons(model):
    """Why calls were not spread."""
    return " ".join(report(model).passes[0].unshared)
