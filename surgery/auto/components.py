"""The models in a pipeline, and what their structure says about how to spread them.

A wrong guess here costs speed, never exactness: every pass gives the one-device result on any model.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from surgery.layers.conv import obstacle
from surgery.passes._boundaries import CONVOLUTIONS, entry_points, has_method
from surgery.passes._transformers import attention_modules, blocks
from surgery.rewrite.paths import join, modules_in

# A convolution over an image uses each weight at far more positions than a transformer has tokens.
_POSITIONS_FOR_EACH_TOKEN = 50
# Convolutions along a sequence with under one in so many parameters are an aside, as in a state-space model.
_MINOR = 10
_HEAD_COUNT = re.compile(r"(?!.*(kv|key|dim|size)).*heads?")
_TOKEN_ARGUMENT = re.compile(r".*(ids|idx|tokens|text)")


class Kind(Enum):
    TRANSFORMER = "a transformer"
    CONVOLUTIONAL = "a convolutional network"
    OTHER = "a model"


@dataclass(frozen=True, eq=False)
class Component:
    """A module that is called as a whole, at ``path`` in the user's object."""

    path: str
    module: nn.Module

    @cached_property
    def kind(self) -> Kind:
        if not self.attention:
            is_spatial = any(len(conv.kernel_size) > 1 for conv in self.convolutions)
            is_major = _MINOR * parameter_count(self.convolutions) > parameter_count([self.module])
            return Kind.CONVOLUTIONAL if is_spatial or is_major else Kind.OTHER
        stack = {*self.attention, *blocks(self.module, self.attention)}
        inside = {module for block in stack for module in block.modules()}
        work = sum(
            parameter_count([conv]) * (_POSITIONS_FOR_EACH_TOKEN if len(conv.kernel_size) > 1 else 1)
            for conv in self.convolutions
            if conv not in inside and any(size > step for size, step in zip(conv.kernel_size, conv.stride))
        )
        return Kind.CONVOLUTIONAL if work > parameter_count(stack) else Kind.TRANSFORMER

    @cached_property
    def attention(self) -> set[nn.Module]:
        return {module for module in attention_modules(self.module) if has_method(module, "forward")}

    @cached_property
    def convolutions(self) -> list[Any]:
        return [x for x in self.module.modules() if isinstance(x, CONVOLUTIONS) and not obstacle(x)]

    @property
    def heads(self) -> int | None:
        """The number of attention heads that most layers have, if they say."""
        counts = Counter(filter(None, map(_heads, self.attention)))
        return max(counts, key=lambda heads: (counts[heads], heads), default=None)

    @property
    def is_autoencoder(self) -> bool:
        return has_method(self.module, "decode") or has_method(self.module, "encode")

    @property
    def reads_tokens(self) -> bool:
        """Whether it is a language model or a text encoder."""
        if not has_method(self.module, "forward"):
            return False
        arguments = [*inspect.signature(type(self.module).forward).parameters][1:2]
        has_table = any(isinstance(module, nn.Embedding) for module in self.module.modules())
        return has_table and any(map(_TOKEN_ARGUMENT.fullmatch, arguments))


def find_components(root: Any, path: str) -> list[Component]:
    """Those in ``root``, which is at ``path``. Modules with no parameters don't count."""
    held = (Component(join(path, name), module) for name, module in modules_in(root).items())
    found: dict[nn.Module, Component] = {}
    for component in (part for whole in held for part in _parts(whole)):
        found.setdefault(component.module, component)
    inner = {x for module in found for x in module.modules() if x is not module}
    return [component for module, component in found.items() if module not in inner]


def _parts(whole: Component) -> Iterator[Component]:
    if not parameter_count([whole.module]):
        return
    children = [Component(join(whole.path, name), child) for name, child in whole.module.named_children()]
    if children and _holds_several_models(whole, children):
        yield from (part for child in children for part in _parts(child))
    else:
        yield whole


def _holds_several_models(whole: Component, children: list[Component]) -> bool:
    """Whether it is a container, or joins models that need different passes, as latent diffusion does."""
    if isinstance(whole.module, ScriptModule):
        return False
    if not entry_points({"": whole.module}):
        return True
    transformers = [child for child in children if child.kind is Kind.TRANSFORMER]
    if any(child.is_autoencoder and child.kind is Kind.CONVOLUTIONAL for child in children):
        return bool(transformers)
    # A transformer that starts with a convolution, such as a patch embedding, can share a spatial mesh.
    apart = [child.module for child in transformers if not child.convolutions]
    return whole.kind is Kind.CONVOLUTIONAL and 2 * parameter_count(apart) > parameter_count([whole.module])


def _heads(attention: nn.Module) -> int | None:
    numbers = {name: value for name, value in vars(attention).items() if type(value) is int and value > 0}
    if count := next((value for name, value in numbers.items() if _HEAD_COUNT.fullmatch(name)), None):
        return count
    query = next((child for child in attention.children() if isinstance(child, nn.Linear)), None)
    return query.out_features // numbers["head_dim"] if query and "head_dim" in numbers else None


def weights_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The parameters whose size is known, each once."""
    found = {id(x): x for module in modules for x in module.parameters() if not nn.parameter.is_lazy(x)}
    return list(found.values())


def parameter_count(modules: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for weight in weights_of(modules))
