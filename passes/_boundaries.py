"""Where a sharding pass hands plain tensors back."""

from collections.abc import Mapping, Sequence
from itertools import chain

from torch import nn

from surgery.comm.group import Group
from surgery.layers.encoder import ZeroPadding
from surgery.layers.watching import WatchEntries, WatchWeights
from surgery.rewrite.edits import Wrap, Wrapper
from surgery.rewrite.matching import Selectors, select
from surgery.rewrite.paths import join, resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context
from surgery.sharding.region import Boundary
from surgery.sharding.stand_ins import Unsharded

CONVOLUTIONS = (nn.Conv3d, nn.ConvTranspose3d, nn.Conv2d, nn.ConvTranspose2d, nn.Conv1d, nn.ConvTranspose1d)
_ENTRY_POINTS = ("forward", "encode", "decode")


def add_boundaries(
    plan: Plan,
    axis: str,
    group: Group,
    sharding: set[nn.Module],
    methods: Sequence[str],
    exclude: Selectors | None,
    context: Context,
) -> None:
    """Wrap the entry points of every module around one of ``sharding``, and the excluded modules."""
    around = select(plan.model, lambda _, m: m not in sharding and not sharding.isdisjoint(m.modules()))
    for path in dict.fromkeys([*entry_points(around), *methods]):
        plan.wrap(
            path,
            Boundary(axis, group, path, resolve_method(plan.model, path)[0], context),
            "returns plain tensors to outside callers",
        )
    add_exclusions(plan, axis, exclude)


def keep_padding_zero(plan: Plan, modules: set[nn.Module]) -> dict[str, nn.Module]:
    """For torch's encoders that are in or around ``modules``, and that drop padding. It returns those."""
    inside = {inner for module in modules for inner in module.modules()}
    encoders = {
        path: encoder
        for path, encoder in plan.model.named_modules()
        if isinstance(encoder, nn.TransformerEncoder)
        and getattr(encoder, "use_nested_tensor", False)
        and not inside.isdisjoint(encoder.modules())
    }
    plan.edits += [Wrap(encoder.layers[-1], "forward", ZeroPadding(encoder)) for encoder in encoders.values()]
    return {**encoders}


def watch_entries(
    plan: Plan, group: Group, context: Context, sharding: set[nn.Module], methods: Sequence[str] = ()
) -> None:
    """Have calls of the model reported in which none of ``sharding`` has sharded its input."""
    _watch(plan, group, WatchEntries(plan.report, context, bool(plan.report.skipped)), sharding, methods)


def watch_weights(plan: Plan, group: Group, modules: set[nn.Module]) -> None:
    """Have calls of the model reported in which none of ``modules`` has a weight that ``group`` splits."""
    _watch(plan, group, WatchWeights(plan.report, group, list(modules)), modules, ())


def _watch(
    plan: Plan, group: Group, wrapper: Wrapper, modules: set[nn.Module], methods: Sequence[str]
) -> None:
    if group.size > 1:
        for path in dict.fromkeys([*outermost_entry_points("", plan.model, modules), *methods]):
            plan.edits.append(Wrap(*resolve_method(plan.model, path), wrapper))
    elif len(plan.mesh.ranks) > 1:
        plan.note("the mesh leaves it one rank, so it shares no work")


def outermost_entry_points(path: str, module: nn.Module, around: set[nn.Module]) -> list[str]:
    if around.isdisjoint(module.modules()):
        return []
    inner = (outermost_entry_points(join(path, name), m, around) for name, m in module.named_children())
    return entry_points({path: module}) or list(chain.from_iterable(inner))


def entry_points(modules: Mapping[str, nn.Module]) -> list[str]:
    """The paths of the methods through which these modules are called."""
    return [join(path, name) for path, m in modules.items() for name in _ENTRY_POINTS if has_method(m, name)]


def add_exclusions(plan: Plan, axis: str, exclude: Selectors | None) -> None:
    for path, module in select(plan.model, exclude or ()).items():
        for inner in _outermost_with_forward(path, module):
            plan.wrap(join(inner, "forward"), Unsharded(axis), "runs on whole tensors")


def has_method(module: nn.Module, name: str) -> bool:
    method = getattr(type(module), name, None)
    return callable(method) and method is not nn.Module.forward


def _outermost_with_forward(path: str, module: nn.Module) -> list[str]:
    if has_method(module, "forward"):
        return [path]
    return [
        p for name, child in module.named_children() for p in _outermost_with_forward(join(path, name), child)
    ]
