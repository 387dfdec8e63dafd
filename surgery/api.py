"""Applying passes, asking what they did, and taking them back."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any, TypeVar

from torch import nn

from surgery._callers import record_callers
from surgery._pass_check import check_same_model, same_passes
from surgery.comm.group import Ranks
from surgery.comm.weights import splitting
from surgery.layers.quantised import SplitQuantised
from surgery.mesh.automatic import automatic_mesh, collide, extended_mesh
from surgery.mesh.mesh import Mesh, MeshLike
from surgery.mesh.topology import Topology, mesh_for
from surgery.registry.base import Pass
from surgery.registry.compose import PassLike, check_together, resolve
from surgery.registry.names import name_of
from surgery.remote import apply_apart
from surgery.rewrite import history, paths
from surgery.rewrite.plan import Plan
from surgery.rewrite.summary import Report
from surgery.sharding.weights import Split

T = TypeVar("T")
Passes = PassLike | Sequence[PassLike]


def apply_passes(
    model: T,
    passes: Passes | Mapping[str, Passes],
    *,
    mesh: MeshLike | Topology | None = None,
    strict: bool = False,
) -> T:
    """Rewrite ``model`` in place, and return it. If anything fails, the model is left as it was.

    Make the same call on every rank. Then call the model as before, on every rank, with the whole input.

    Args:
        model: A module; or, if ``passes`` is a dict, any object that holds modules.
        passes: A list of names, ``(name, options)`` pairs and ``Pass`` instances, applied in order.
            Or a dict from dotted paths into ``model`` to such lists.
        mesh: Sizes by axis, such as ``{"tile": 2, "width": 2}``, a ``Topology``, or a ``DeviceMesh``
            with named axes. By default the mesh of the passes already on the model, or else the passes
            share out all ranks.
        strict: Raise where the model would otherwise fall back to a slower way, such as a gather.
    """
    by_path = passes if isinstance(passes, Mapping) else {"": passes}
    if not by_path:
        raise ValueError("the dict of passes is empty")
    targets = {path: _module_at(model, path) for path in by_path}
    instances = {path: resolve(items) for path, items in by_path.items()}
    axes = dict.fromkeys(axis for listed in instances.values() for item in listed for axis in item.axes)
    given = mesh if isinstance(mesh, Topology) else Mesh.of(mesh, axes)
    with same_passes(instances, _earlier_mesh(targets.values()) if mesh is None else given, axes) as everyone:
        _apply_all(model, targets, instances, given, strict, everyone)
    history.remember_parts(model, targets)
    return model


def _apply_all(
    model: Any,
    targets: Mapping[str, nn.Module],
    instances: Mapping[str, list[Pass]],
    given: Mesh | Topology,
    strict: bool,
    everyone: Ranks,
) -> None:
    steps: list[history.Step] = []
    try:
        for path, target in targets.items():
            check_together([*(step.applied for step in history.own_steps(target)), *instances[path]])
            own = _mesh_for(target, instances[path], given)
            check_same_model(target, instances[path], own, strict, everyone)
            apply = partial(_apply, target, mesh=own, strict=strict)
            if own.apart:
                apply_apart(target, instances[path], own, apply, steps)
            else:
                for instance in instances[path]:
                    steps.append(apply(instance))
        for root in model, *targets.values():
            _check_nesting(root)
        for target in targets.values():
            record_callers(target, everyone)
    except BaseException:
        for step in reversed(steps):
            step.revert()
        raise


def undo(model: T) -> T:
    """Take back every pass on ``model`` and on the modules in it, and return it."""
    while steps := history.all_steps(model):  # a swap that is taken back may uncover more
        steps[-1][1].revert()
    history.forget_parts(model)
    return model


def report(model: Any) -> Report:
    """What the passes on ``model`` matched and skipped, what had to gather, and what stayed whole."""
    steps = history.all_steps(model)
    reports = tuple(replace(copy.deepcopy(step.report), target=path) for path, step in steps)
    spread = {step.model: own for (_, step), own in zip(steps, reports) if _is_spread(step)}
    for module, own in spread.items():
        for name, weight in module.named_parameters():
            if type(weight) is nn.Parameter and not weight.is_meta:
                own.replicated.note("the weight", weight.shape, weight.dtype, partial(str, name))
    return Report(reports)


def _is_spread(step: history.Step) -> bool:
    return bool(step.applied.axes) and len(step.mesh.ranks) > 1


def parallel_vae_tile(
    vae: T,
    decode: str = "decode",
    decoder: str = "decoder.forward",
    *,
    mesh: MeshLike | Topology | None = None,
    strict: bool = False,
    **options: Any,
) -> T:
    """Spread the calls that the method ``decode`` makes to the method ``decoder`` over the ranks.

    Short for ``apply_passes(vae, [("vae_tile", {"decode": decode, "decoder": decoder, **options})])``.
    """
    options = {"decode": decode, "decoder": decoder, **options}
    return apply_passes(vae, [("vae_tile", options)], mesh=mesh, strict=strict)


def _module_at(root: Any, path: str) -> nn.Module:
    if isinstance(target := paths.resolve(root, path), nn.Module):
        return target
    if path:
        raise TypeError(f"{path!r} is a {type(target).__name__}, not an nn.Module")
    raise TypeError(
        f"a {type(root).__name__} is not an nn.Module. To rewrite a module inside it, "
        "give the passes by path, as in {'vae': ['patch_conv3d']}"
    )


def _earlier_mesh(models: Iterable[nn.Module]) -> Mesh:
    """The ``DeviceMesh`` that passes have put all of ``models`` on, which may span part of the job."""
    meshes = [
        next((step.mesh for step in history.own_steps(model) if step.applied.axes), None) for model in models
    ]
    first = meshes[0]
    return first if first and first.given_groups and all(m == first for m in meshes) else Mesh.of(None)


def _mesh_for(model: nn.Module, passes: Sequence[Pass], given: Mesh | Topology) -> Mesh:
    """The passes on one model share one mesh."""
    steps = [step for step in history.own_steps(model) if step.applied.axes]
    wanted = [instance.axes for instance in passes]
    if isinstance(given, Topology):
        axes = [*(step.applied.axes for step in steps), *wanted]
        given = mesh_for(given, axes) if any(axes) else Mesh.of(None)
    if not steps:
        return automatic_mesh(wanted, given.ranks) if given.automatic else given
    earlier = steps[-1].mesh
    if not given.automatic and given != earlier:
        raise ValueError(f"the model is rewritten for {earlier}, not {given}: call surgery.undo(model) first")
    if not given.automatic or not earlier.shared:
        return earlier
    if mesh := extended_mesh(earlier, [step.applied.axes for step in steps], wanted):
        return mesh
    raise ValueError(
        f"no ranks are left for {', '.join(name_of(instance) for instance in passes if instance.axes)}: "
        f"all {len(earlier.ranks)} went to {', '.join(step.report.name for step in steps)}. "
        "Apply the passes in one call, or give each call the same mesh="
    )


def _check_nesting(root: Any) -> None:
    """Passes on a module and on one inside it are given their ranks separately, and must not collide."""
    for (outer_path, outer), (inner_path, inner) in permutations(history.all_steps(root), 2):
        if (
            outer.model is not inner.model
            and collide(outer.mesh, outer.applied.axes, inner.mesh, inner.applied.axes)
            and inner.model in outer.model.modules()
        ):
            raise ValueError(
                f"{outer.report.name} on {outer_path or 'the model'} and {inner.report.name} on "
                f"{inner_path}, which is inside it, would both spread over the same ranks. Apply both to "
                "one module, with include= to narrow them, or give both one mesh= with an axis for each"
            )


def _apply(model: nn.Module, instance: Pass, mesh: Mesh, strict: bool) -> history.Step:
    name = name_of(instance)
    earlier = [step.applied for step in history.own_steps(model)]
    plan = Plan(
        model, name, mesh, include=instance.include, exclude=instance.exclude, strict=strict, earlier=earlier
    )
    instance.plan(plan)
    if not plan.edits:
        details = "".join(f"\n  {line}" for line in plan.report.details())
        raise ValueError(f"{name} matched nothing in {type(model).__name__}{details}")
    with splitting(
        (edit.module, edit.name) for edit in plan.edits if isinstance(edit, (Split, SplitQuantised))
    ):
        return history.commit(plan, instance)
