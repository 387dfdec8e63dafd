"""Absurd options."""

import json

import pytest
import torch
from torch import nn

import surgery
from surgery import apply_passes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: surgery.RankPool(10**6), "size may be at most 1024"),
        (lambda: surgery.RankPool(2, threads=10**6), "threads may be at most 1024"),
        (lambda: surgery.run(print, world_size=10**6), "world_size may be at most 1024"),
        (
            lambda: surgery.verify(nn.ReLU(), "ulysses", torch.ones(1), mesh={"ulysses": 10**6}),
            "at most 1024",
        ),
        (lambda: surgery.init(rank=0, world_size=10**6), "at most 131072 ranks"),
        (lambda: surgery.plot.mesh({"data": 1000, "width": 1000}), "at most 131072"),
        (lambda: surgery.plan(nn.ReLU(), "ulysses", torch.ones(1), 10**6), "1 to 4096 ranks"),
        (lambda: surgery.Topology(ulysses=10**6), "1000000 ranks, but the job has 1"),
        (lambda: apply_passes(nn.ReLU(), "ulysses", mesh={"ulysses": 10**18}), "but the job has 1"),
        (lambda: surgery.init(timeout=0), "from 1 ms to 100 years"),
        (lambda: surgery.init(timeout="60"), "seconds or a timedelta"),
        (lambda: surgery.RankPool(2, timeout=float("nan")), "from 1 ms to 100 years"),
        (lambda: apply_passes(nn.ReLU(), ("vae_tile", {"tile_size": 0})), "tile_size must be at least 1"),
        (lambda: apply_passes(nn.ReLU(), ("chunk", {"budget": 0})), "at least 4096"),
        (lambda: apply_passes(nn.ReLU(), ("pipeline_parallel", {"microbatches": 10**9})), "from 1 to"),
        (lambda: apply_passes(nn.ReLU(), ["chunk"] * 10**6), "at most 256 passes"),
        (
            lambda: surgery.Recipe.from_json(json.dumps({"version": 1, "passes": ["ring"] * 10**5})),
            "most 256",
        ),
        (lambda: surgery.Recipe.from_json(" " * 10**7 + "{}"), "1048576"),
        (lambda: surgery.Recipe.from_json("[" * 10**5 + "]" * 10**5), "nested"),
    ],
)
def test_absurd_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()
