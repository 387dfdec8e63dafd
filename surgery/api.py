"""Applying passes, and taking them back."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import permutations
from typing import Any, TypeVar

from torch import nn

from surgery._callers import record_callers
from surgery._names import unknown
from surgery._pass_check import check_same_model, same_passes
from surgery._reducers import add_reducer
from surgery.comm.group import Ranks
from surgery.comm.weights import splitting
from surgery.layers.quantised import SplitQuantised
from surgery.mesh.automatic import automatic_mesh, collide, extended_mesh
from surgery.mesh.mesh import Mesh, MeshLike, is_by_path
from surgery.mesh.topology import Topology, mesh_for
from surgery.registry.base import Pass
from surgery.registry.choosing import Assignment, ChoosingPass, Chosen
from surgery.registry.compose import PassLike, check_together, resolve
from surgery.registry.names import name_of
from surgery.remote import apply_apart
from surgery.rewrite import history, paths
from surgery.rewrite.plan import Plan
from surgery.sharding.weights import Split

T = TypeVar("T")
Passes = PassLike | Sequence[PassLike]


def apply_passes(
    model: T,
    passes: Passes | Mapping[str, Passes],
    *,
    mesh: MeshLike | Topology | Mapping[str, Mapping[str, int]] | None = None,
    strict: bool = False,
) -> T:
    """Rewrite ``model`` in place, and return it. If anything fails, the model is left as it was.

    Make the same call on every rank. Then call the model as before, on every rank, with the whole input.

    Args:
        model: A module; or, if ``passes`` is ``"auto"`` or a dict, any object that holds modules.
        passes: A list of names, ``(name, options)`` pairs and ``Pass`` instances, applied in order.
            Or a dict from dotted paths into ``model`` to such lists. ``"auto"`` chooses them.
        mesh: Sizes by axis, such as ``{"tile": 2, "width": 2}``, a ``Topology``, or a ``DeviceMesh``
            with named axes. Or a dict from the paths in ``passes`` to sizes. By default the mesh of the
            passes already on the model, or else the passes share out all ranks.
        strict: Raise where the model would otherwise fall back to a slower way, such as a gather.
    """
    by_path = passes if isinstance(passes, Mapping) else {"": passes}
    if not by_path:
        raise ValueError("the dict of passes is empty")
    assignments = _assignments(model, {path: resolve(items) for path, items in by_path.items()}, mesh)
    targets = {path: _module_at(model, path) for path in assignments}
    with same_passes(assignments, _earlier_mesh(targets.values()) if mesh is None else None) as everyone:
        _apply_all(model, targets, assignments, strict, everyone)
    history.remember_parts(model, targets)
    return model


def _assignments(model: Any, instances: Mapping[str, list[Pass]], mesh: Any) -> dict[str, Assignment]:
    """By path, the passes and the mesh that the user gave, or that a choosing pass picks."""
    meshes = _given_meshes(mesh, instances)
    found: dict[str, Assignment] = {}
    for path, listed in instances.items():
        given = {path: Assignment(listed, meshes[path])}
        if isinstance(chooser := listed[0], ChoosingPass) and len(listed) == 1:
            with same_passes(given):
                given = chooser.choose(model, path, meshes[path])
        found |= {inner: x for inner, x in given.items() if inner == path or inner not in instances}
    return found


def _given_meshes(mesh: Any, instances: Mapping[str, list[Pass]]) -> dict[str, Mesh | Topology]:
    def axes(*lists: list[Pass]) -> dict[str, None]:
        return dict.fromkeys(axis for listed in lists for item in listed for axis in item.axes)

    if not is_by_path(mesh):
        common = mesh if isinstance(mesh, Topology) else Mesh.of(mesh, axes(*instances.values()))
        return dict.fromkeys(instances, common)
    for path in mesh.keys() - instances.keys():
        raise unknown(
            "path", path, instances, " in mesh=, which needs the passes as a dict with the same paths"
        )
    meshes: dict[str, Mesh | Topology] = {}
    for path, listed in instances.items():
        if not isinstance(sizes := mesh.get(path), Mapping | None):
            raise TypeError(f"the mesh for {path!r} must be a dict such as {{'width': 2}}, not {sizes!r}")
        try:
            meshes[path] = Mesh.of(sizes, axes(listed))
        except ValueError as error:
            raise ValueError(f"for {path!r}, {error}") from None
    return meshes


def _apply_all(
    model: Any,
    targets: Mapping[str, nn.Module],
    assignments: Mapping[str, Assignment],
    strict: bool,
    everyone: Ranks,
) -> None:
    steps: list[history.Step] = []
    try:
        for path, target in targets.items():
            instances, given = assignments[path]
            check_together([*(step.applied for step in history.own_steps(target)), *instances])
            own = _mesh_for(target, instances, given)
            check_same_model(target, instances, own, strict, everyone)
            apply = partial(_apply, target, mesh=own, strict=strict)
            if own.apart:
                apply_apart(target, instances, own, apply, steps)
            else:
                for instance in instances:
                    steps.append(apply(instance))
        for root in model, *targets.values():
            _check_nesting(root)
        for target in targets.values():
            record_callers(target, everyone)
            add_reducer(target)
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
        "give the passes by path, as in {'vae': ['patch_conv3d']}, or give 'auto'"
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
    if not plan.edits and not isinstance(instance, Chosen):
        details = "".join(f"\n  {line}" for line in plan.report.details())
        raise ValueError(f"{name} matched nothing in {type(model).__name__}{details}")
    with splitting(
        (edit.module, edit.name) for edit in plan.edits if isinstance(edit, (Split, SplitQuantised))
    ):
        return history.commit(plan, instance)
