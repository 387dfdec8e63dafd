"""What the tests in the files named ``test_plan.py`` share."""

import torch
from plan_models import Transformer

from surgery import Hardware, plan

FAST_LINKS = {"memory": 80e9, "speed": 1e12, "bandwidth": 1e12, "latency": 0}


def large():
    with torch.device("meta"):
        return Transformer(dim=1024, heads=8, depth=1), torch.empty(1, 16384, 1024)


def plan_large(passes="ulysses", world_size=8, **hardware):
    model, x = large()
    return plan(model, passes, x, world_size, hardware=Hardware(**FAST_LINKS | hardware))
