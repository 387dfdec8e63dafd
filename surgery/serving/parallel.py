"""``surgery.parallelize``."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from surgery._device import accelerator_type, device_count
from surgery.api import Passes
from surgery.comm.world import MOST_RANKS, as_timeout, init, launched_size, local_rank, position, settings
from surgery.launch.pool import check_count
from surgery.mesh.mesh import MeshLike
from surgery.mesh.topology import Topology
from surgery.recipe import Recipe
from surgery.registry.compose import resolve
from surgery.serving.driver import Driver
from surgery.serving.model import Blueprint, check_model, home_of, is_builder, libraries_of
from surgery.serving.patches import check_patches, patches_around
from surgery.serving.ranks import Archive, JobRanks, OwnRanks, follow
from surgery.serving.reference import Kind, Operation, Reference

_CPU = torch.device("cpu")


class Parallel(Reference):
    """A model on its ranks. Calls, attributes and methods are the model's, but for the names below."""

    __slots__ = ()

    def cancel(self, thread: threading.Thread | None = None) -> bool:
        """Make the running call raise ``concurrent.futures.CancelledError``, and tell whether there was one.

        Args:
            thread: Cancel this thread's call instead, also if it is still queued.
        """
        if not isinstance(thread, threading.Thread | None):
            raise TypeError(f"expected the threading.Thread whose call to cancel, not {thread!r}")
        return bool(self._surgery_handle.owner.cancel(thread))

    def close(self) -> None:
        """Cancel all calls, and end the ranks."""
        self._surgery_handle.owner.close()

    def __enter__(self) -> "Parallel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def parallelize(
    model: Any,
    devices: int | Sequence[int | str | torch.device] | None = None,
    passes: Passes | Mapping[str, Passes] | Recipe = "auto",
    *,
    mesh: MeshLike | Topology | Mapping[str, Mapping[str, int]] | Callable[[], Any] | None = None,
    example: Any = None,
    timeout: float | timedelta = 600,
) -> Any:
    """Start a rank for each device, and return an object that is used like ``model`` and runs on them all.

    The result is a context manager. It has ``close()``, ``cancel()``, and ``on_ranks(function, *args)``,
    which calls ``function(model, *args)`` on every rank.

    Under ``torchrun`` every rank calls this. It returns on the first. The others serve that one until it
    closes, and then raise ``SystemExit(0)``.

    Args:
        model: A module or an object that holds modules, which is copied and left unchanged. Or a function
            that builds it, which each rank calls.
        devices: A count, or a list of indices or devices. Default: all accelerators, or else 2 CPU ranks.
        passes: As for ``apply_passes``, or a ``Recipe``.
        mesh: As for ``apply_passes``. A ``Topology`` can be made only where there are ranks, so give a
            function that makes it.
        example: A typical request for ``"auto"``: a function that makes it on the model, or its inputs.
        timeout: Seconds that a rank waits for another. It limits neither a request nor the time between two.

    Raises:
        RankError: A rank died as it started. Other errors are those of the builder and of the passes.
    """
    seconds = as_timeout(timeout).total_seconds()
    if not is_builder(model):
        check_model(model, "the model")
    home = _CPU if is_builder(model) else home_of(model)
    blueprint = Blueprint(model, _checked_passes(passes, mesh, example), mesh, home == _CPU)
    driver = (_job_driver if launched_size() > 1 else _own_driver)(blueprint, devices, home, seconds)
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            fast = driver.perform(Operation(Kind.CHANGE, "building the model", id, (), {}))
        driver.libraries = fast._surgery_query(libraries_of)
        check_patches(*fast._surgery_query(patches_around))
    except BaseException:
        driver.close()
        raise
    return fast


def _own_driver(blueprint: Blueprint, devices: Any, home: torch.device, timeout: float) -> Driver:
    chosen = _devices(devices)
    archive = Archive(blueprint)
    start = partial(OwnRanks, archive, list(map(str, chosen)), timeout)
    driver = Driver(start, archive.file.close, home, chosen[0].type, timeout, Parallel)
    driver.share(archive.classes)
    return driver


def _job_driver(blueprint: Blueprint, devices: Any, home: torch.device, timeout: float) -> Driver:
    device = init(timeout=timeout, device=_device_in_job(devices))
    if settings().has_served:
        raise RuntimeError(
            "a launcher's other ranks serve one parallelize, and end with it. Put the models into one object"
        )
    settings().has_served = True
    if position()[0] > 0:
        follow(blueprint)
    ranks = JobRanks(blueprint)
    driver = Driver(lambda: ranks, None, home, device.type, timeout, Parallel)
    driver.share_script()
    driver.sit_beside(ranks.server)
    return driver


def _checked_passes(passes: Any, mesh: Any, example: Any) -> Any:
    """A typo need not wait for the ranks to start."""
    if isinstance(passes, Recipe) and mesh is not None:
        raise ValueError("a Recipe has its own mesh, so mesh= can't be given with it")
    if example is not None:
        if passes not in ("auto", ["auto"]):
            raise ValueError("example= is for passes='auto', which chooses by it")
        return [("auto", {"example": example})]
    if not isinstance(passes, Recipe):
        for items in passes.values() if isinstance(passes, Mapping) else [passes]:
            resolve(items)
    return passes


def _devices(devices: Any) -> list[torch.device]:
    kind, available = accelerator_type(), device_count()
    if not isinstance(devices, (list, tuple, range)):
        count = (available or 2) if devices is None else devices
        if not isinstance(count, int):
            raise TypeError(f"devices must be a count or a list such as [0, 1], not {devices!r}")
        check_count("devices", count)
        devices = range(count)
    check_count("the number of devices", len(devices))
    chosen = [_device(item, kind) for item in devices]
    if len({device.type for device in chosen}) > 1:
        raise ValueError(f"the devices must be of one type, not {list(devices)}")
    if chosen[0].type == "cpu":
        return [_CPU] * len(chosen)
    if chosen[0].type != kind or any(x.index is None or x.index >= available for x in chosen):
        has = f"{kind}:0 to {kind}:{available - 1}" if available else "no accelerator"
        raise ValueError(
            f"the devices {', '.join(map(str, chosen))} were asked for, but this machine has {has}"
        )
    return chosen


def _device(item: Any, kind: str) -> torch.device:
    if type(item) is int and item >= 0:
        return _CPU if kind == "cpu" else torch.device(kind, item)
    if isinstance(item, (str, torch.device)):
        with suppress(RuntimeError):
            return torch.device(item)
    raise ValueError(f"a device is an index such as 0 or a name such as 'cuda:0', not {item!r}")


def _device_in_job(devices: Any) -> torch.device | None:
    """The launcher has decided how many ranks there are. A list says which device each of a node's gets."""
    if devices is None:
        return None
    is_list = isinstance(devices, (list, tuple, range))
    if not is_list:
        check_count("devices", devices, MOST_RANKS)
    size = launched_size()
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if (len(devices) if is_list else devices) not in ((on_node,) if is_list else (on_node, size)):
        raise ValueError(
            f"devices is {devices!r}, but the launcher has started {size} ranks, {on_node} on this node"
        )
    return _devices(devices)[local_rank()] if is_list else None
