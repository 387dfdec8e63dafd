"""``pipeline_parallel``: place a model's stack of blocks on stages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from surgery.comm.group import Channel, Group, Role
from surgery.passes._batch import batch_of, check_batch_dim
from surgery.passes._boundaries import entry_points, has_method, keep_padding_zero
from surgery.passes._transformers import attention_modules
from surgery.passes._weights import clash, split, users_of
from surgery.pipeline.call import Stages
from surgery.pipeline.microbatch import StagedBlock
from surgery.pipeline.placement import Block, Method, Placement
from surgery.pipeline.runner import Runner
from surgery.registry import Pass, register_pass
from surgery.rewrite.matching import select
from surgery.rewrite.paths import join, resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context
from surgery.sharding.weights import obstacle

AXIS = "pipeline"

_MOST_MICROBATCHES = 4096
# Stacks that make up less of the stacks' bytes, such as a refiner of prompts, stay on every rank.
_MINOR = 1 / 8


@register_pass("pipeline_parallel")
@dataclass(frozen=True)
class PipelineParallelPass(Pass):
    """Gives each stage consecutive blocks, and only their weights. The rest of the model is replicated.

    Args:
        placement: ``"bytes"`` evens out the parameter bytes, ``"count"`` the number of blocks, and
            ``"balanced"`` both as far as it can. Or a list with each block's stage.
        lighten_last: With ``"count"``, give the last stage, which runs the head, up to two blocks fewer.
        microbatches: Split the batch into at most this many parts, so that the stages work at once.
        dim: The batch dim of the inputs.
        methods: Dotted paths of methods that call blocks, beside ``forward``, ``encode`` and ``decode``.
    """

    axes = (AXIS,)
    conflicts = ("vae_tile", "place_output", "pipeline_parallel")

    placement: Method | Sequence[int] = "balanced"
    lighten_last: bool = False
    microbatches: int = 1
    dim: int | None = None
    methods: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not 1 <= self.microbatches <= _MOST_MICROBATCHES:
            raise ValueError(f"microbatches must be from 1 to {_MOST_MICROBATCHES}, not {self.microbatches}")
        if self.lighten_last and self.placement != "count":
            raise ValueError("lighten_last goes with placement='count'")
        check_batch_dim(self.dim)

    def plan(self, plan: Plan) -> None:
        stacks = _heavy_stacks(plan.model)
        where = {
            m: (n, (i + 0.5) / len(stack)) for n, stack in enumerate(stacks) for i, m in enumerate(stack)
        }
        if not (found := plan.find(lambda _, module: module in where)):
            plan.note("it looks for an nn.ModuleList or nn.Sequential of modules with parameters")
            return
        parts, group = plan.mesh.partition(AXIS), plan.mesh.group(AXIS).with_role(Role.STAGE)
        context = Context.of(plan)
        blocks = {block: Block(path, _bytes(block), *where[block]) for path, block in found.items()}
        ranks = [tuple(sorted(each)) for each in zip(*map(sorted, parts))]
        placement = Placement(blocks, self.placement, self.lighten_last, group, ranks, plan.report)
        for path, block in found.items():
            plan.wrap(path, StagedBlock(block, path, placement), placement.describe(block))
        _place_weights(plan, placement, context)

        back = Group.from_partition(parts, Channel.BACKWARD_SENDS)
        stages = Stages(plan.model, placement, back, self.microbatches, context)
        around = select(
            plan.model, lambda _, m: m not in blocks and not blocks.keys().isdisjoint(m.modules())
        )
        for path in dict.fromkeys([*entry_points(around), *self.methods]):
            batch = batch_of(*resolve_method(plan.model, path), self.dim)
            plan.wrap(path, Runner(stages, batch, path), "runs the stages")
        for path, encoder in keep_padding_zero(plan, set(blocks)).items():  # a proxy can't be nested
            plan.configure(path, partial(setattr, encoder, "use_nested_tensor", False), "pads its input")


def _place_weights(plan: Plan, placement: Placement, context: Context) -> None:
    numbers = {block: placement.stage_of(block).number for block in placement.blocks}
    homes: dict[nn.Module, int | None] = {}
    for block, number in numbers.items():
        homes |= {m: number if homes.get(m, number) == number else None for m in block.modules()}
    users, seen = users_of(plan.model), set()
    for block, (path, *_) in placement.blocks.items():
        for name, weight in _stored(block).items():
            if {homes.get(user) for user in users[id(weight)]} != {numbers[block]}:
                plan.skip(join(path, name), "it is used outside its stage too, so every rank holds it")
            elif reason := obstacle(weight) or clash(weight, placement.group):
                raise ValueError(f"pipeline_parallel can't place {join(path, name)}: {reason}")
            elif weight.ndim and weight.numel() and id(weight) not in seen:
                seen.add(id(weight))
                split(
                    plan, path, name, placement.layout_for(block, weight), context, plan.report.matched[path]
                )


def _stored(block: nn.Module) -> dict[str, Tensor]:
    """Its parameters and persistent buffers. The other buffers are often caches that change their shape."""
    saved = block.state_dict(keep_vars=True)
    return dict(block.named_parameters()) | {name: x for name, x in block.named_buffers() if name in saved}


def _bytes(module: nn.Module) -> int:
    return sum(p.numel() * p.element_size() for p in module.parameters() if not obstacle(p))


def _heavy_stacks(model: nn.Module) -> list[list[nn.Module]]:
    """The stacks with most of the bytes; of those with attention, if there are any."""
    attention, stacks = attention_modules(model), list(_stacks(model))
    attending = [stack for stack in stacks if any(not attention.isdisjoint(m.modules()) for m in stack)]
    sizes = [(sum(map(_bytes, stack)), stack) for stack in attending or stacks]
    least = _MINOR * sum(size for size, _ in sizes)
    if sum(size for size, _ in sizes if size < least) > least:  # together they are not minor
        least = 0
    return [stack for size, stack in sizes if size >= least]


def _stacks(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost lists of modules.

    If most of a list's bytes are in a stack inside one member, which is unlike the others, the lists inside
    it are given instead.
    """
    if isinstance(module, (nn.ModuleList, nn.Sequential)) and (members := _members(module)):
        heaviest = max(members, key=_bytes)
        is_odd = sum(type(member) is type(heaviest) for member in members) == 1 < len(members)
        inner = (stack for stack in _stacks(heaviest) if sum(map(_bytes, stack)) * 2 > _bytes(module))
        if not is_odd or next(inner, None) is None:
            yield members
            return
    for child in module.children():
        yield from _stacks(child)


def _members(container: nn.Module) -> list[nn.Module]:
    children = (child for child in container.children() if next(child.parameters(), None) is not None)
    return [m for child in children for m in ([child] if has_method(child, "forward") else _members(child))]
