"""A small sampler with a diffusion pipeline's habits, which starts faster than a real one."""

import os
import random
import time
from contextlib import contextmanager
from dataclasses import dataclass

import numpy
import psutil
import torch
from torch import nn
from tqdm import tqdm

PASSES = {"net": ["patch_conv3d"]}


class SizeError(ValueError):
    def __init__(self, width):
        super().__init__(f"the width {width} is too small")
        self.width = width


@dataclass
class Schedule:
    rate: float = 0.5


class Sampler:
    def __init__(self):
        self.net = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.SiLU(), nn.Conv3d(4, 2, 3, padding=1))
        self.schedule, self.options = Schedule(), {"shifts": [0.0]}

    def __call__(
        self, width=9, steps=3, *, generator=None, callback=None, bar=False, fault=None, history=None
    ):
        if width < 2:
            raise SizeError(width)
        self._interrupt, device = False, self.net[0].weight.device
        x = torch.randn(1, 2, 2, 3, width, generator=generator, device="cpu").to(device)
        x = x + random.random() + numpy.random.rand() + sum(self.options["shifts"])
        for step in tqdm(range(steps), "sampling", disable=not bar):
            if self._interrupt:
                break
            if fault and step == 1 and os.environ["RANK"] == "1":
                FAULTS[fault]()
            x = x - self.schedule.rate * self.net(x)
            if history is not None:
                history.append(step)
            if callback is not None:
                x = (callback(self, step, {"x": x}) or {"x": x})["x"]
        return x

    def shift_by_file(self, path):
        self.options["shifts"].append(float(path.read_text()))
        return "shifted"

    def load_bias(self, path):
        self.net[0].bias.data.fill_(float(path.read_text()))

    def add_noise(self, x, generator):
        x += torch.rand(x.shape, generator=generator)

    def scale(self, x):
        return x.mul_(2)

    def learn(self):
        with torch.no_grad():
            return self.net[0].bias.add_(1).clone()

    def save_log(self, path):
        with path.open("a") as file:
            file.write("saved\n")

    def save_sample(self, path):
        torch.save(self(), path)

    def stream(self, steps):
        for step in range(steps):
            yield self(steps=step + 1)

    @contextmanager
    def slowed(self):
        self.schedule.rate /= 2
        yield
        self.schedule.rate *= 2


def _run_out_of_memory():
    raise torch.OutOfMemoryError("out of memory on this rank")


FAULTS = {"memory": _run_out_of_memory, "death": lambda: os._exit(3)}


def seeded(function, *args, **kwargs):
    torch.manual_seed(1), random.seed(2), numpy.random.seed(3)
    return function(*args, **kwargs)


def rank_processes(fast):
    def gathered(_):
        torch.distributed.all_gather_object(ids := [None] * torch.distributed.get_world_size(), os.getpid())
        return torch.tensor(ids)

    return fast.on_ranks(gathered).tolist()


def have_ended(pids):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(lives, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(lives, pids))
