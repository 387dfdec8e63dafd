"""Optimizer state and random numbers, saved so that any number of ranks can go on from them."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.optim import Optimizer

from surgery._device import default_generators
from surgery.comm.world import is_joined
from surgery.sharding.subclass import layouts_of


def has_split_weights(model: nn.Module) -> bool:
    return any(map(layouts_of, model.parameters()))


def save_optimizer(optimizer: Optimizer, folder: Path) -> None:
    """Every rank calls this, and writes its own shards."""
    state = optimizer.state_dict()
    by_number = {str(number): values for number, values in state["state"].items()}
    with _ordinary_errors():
        dcp.save({**state, "state": by_number}, checkpoint_id=folder, no_dist=not is_joined())


def load_optimizer(optimizer: Optimizer, folder: Path) -> None:
    """Every rank calls this, and reads its own shards.

    The room for them is made from the checkpoint's list of tensors. torch's ``get_state_dict`` would take a
    step to make it, and then ask for the state of weights that have never had a gradient.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    metadata = dcp.FileSystemReader(folder).read_metadata()
    paths = metadata.planner_data
    flat = {key: _room(paths[key], stored, weights) for key, stored in metadata.state_dict_metadata.items()}
    with _ordinary_errors():
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(flat, checkpoint_id=folder, planner=planner, no_dist=not is_joined())
    state = _nested({paths[key]: value for key, value in flat.items()})
    by_number = {int(number): values for number, values in state.get("state", {}).items()}
    optimizer.load_state_dict({**state, "state": by_number})


def _room(path: tuple[Any, ...], stored: Any, weights: list[Tensor]) -> Tensor | None:
    if not isinstance(stored, dcp.TensorStorageMetadata):
        return None
    dtype, number = stored.properties.dtype, int(path[1]) if path[0] == "state" else len(weights)
    if number < len(weights) and stored.size == weights[number].shape:
        return torch.empty_like(weights[number].detach(), dtype=dtype)
    return torch.empty(stored.size, dtype=dtype, device="cpu")


def _nested(flat: dict[tuple[Any, ...], Any]) -> Any:
    """The dicts and lists that have these values at these paths. A whole number is an index of a list."""
    if () in flat:
        return flat[()]
    branches: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for (first, *rest), value in flat.items():
        branches.setdefault(first, {})[tuple(rest)] = value
    if all(isinstance(key, int) for key in branches):
        return [_nested(branches[key]) for key in sorted(branches)]
    return {key: _nested(branch) for key, branch in branches.items()}


@contextmanager
def _ordinary_errors() -> Iterator[None]:
    """All ranks raise torch's error together, but it is no ``Exception``."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise RuntimeError(f"the optimizer's checkpoint failed on rank {rank}: {cause}") from error


def rng_state(device: torch.device) -> dict[str, Any]:
    """That of torch, Python and NumPy, in types that ``torch.load`` takes with ``weights_only``."""
    state = {
        "torch": [each.get_state() for each in default_generators([device])],
        "python": random.getstate(),
    }
    if numpy := sys.modules.get("numpy.random"):
        name, words, *rest = numpy.get_state()
        state["numpy"] = name, words.tolist(), *rest
    return state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    for generator, own in zip(default_generators([device]), state["torch"]):
        generator.set_state(own)
    random.setstate(state["python"])
    if "numpy" in state and (numpy := sys.modules.get("numpy.random")):
        numpy.set_state(state["numpy"])
