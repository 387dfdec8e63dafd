"""The hardware of this job, for a choice that every rank has to make alike."""

import math
import os
from array import array
from dataclasses import replace

import torch

from surgery._device import accelerator_type, device_count
from surgery.analysis.planning.hardware import Hardware
from surgery.comm.group import Ranks
from surgery.comm.host import Topic, gather_bytes
from surgery.comm.world import node_count, rank_device, ranks_per_node, settings

# Speeds and links are assumed, not measured. They only rank strategies, which all give the same result.
_ACCELERATOR = Hardware(memory=80e9, speed=300e12, bandwidth=100e9)
_BETWEEN_NODES = 25e9
_CPU = Hardware(memory=80e9, speed=50e9, bandwidth=1e9, latency=50e-6, communicator_memory=0)
# The rest is for the runtime, the allocator's gaps and other processes.
_USABLE = 0.9


def device_type() -> str:
    """Where the model will run, wherever its weights are now."""
    return device.type if (device := settings().device) else accelerator_type()


def detect(ranks: Ranks) -> Hardware:
    """With the usable memory of the rank that has the least. All ``ranks`` call it together."""
    gathered = gather_bytes(Topic.NUMBERS, array("q", [_memory()]).tobytes(), ranks)
    memory = _USABLE * min(array("q", data)[0] for data in gathered)
    if device_type() == "cpu":
        return replace(_CPU, memory=memory)
    bandwidth = _BETWEEN_NODES if node_count() > 1 else _ACCELERATOR.bandwidth
    return replace(_ACCELERATOR, memory=memory, bandwidth=bandwidth)


def _memory() -> int:
    """This rank's share of a device's."""
    if (kind := device_type()) == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks_per_node()
    total = torch.get_device_module(kind).get_device_properties(rank_device(kind)).total_memory
    # A launcher may show each rank only its own device, so one device does not mean that they share it.
    return int(total) // (math.ceil(ranks_per_node() / device_count()) if device_count() > 1 else 1)
