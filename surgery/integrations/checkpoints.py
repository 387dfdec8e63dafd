"""How transformers and diffusers name, describe and convert the files of a checkpoint.

Which keys a model renames or packs is looked up in the library's own tables.
Torch's ``get_state_dict`` is also taught here to gather split weights, once it has been imported.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from surgery._torch.checkpointing import STATE_DICTS, on_gathering_state
from surgery.checkpoint.conventions import Convention, Conversion
from surgery.checkpoint.sources import Source, converted
from surgery.integrations.imports import ImportWatcher
from surgery.sharding.context import Context
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor

_watcher = ImportWatcher({STATE_DICTS: partial(on_gathering_state, kind=ShardedTensor, gather=full_tensor)})
Context.preparations.append(_watcher.start)


class _HuggingFace(Convention):
    def is_described(self, folder: Path) -> bool:
        return (folder / "config.json").is_file()

    def _check_plain(self) -> None:
        """``from_pretrained`` would only warn of keys that it does not know, and leave weights random."""
        for attribute, what in ("peft_config", "has adapters"), ("hf_quantizer", "is quantised"):
            if vars(self.model).get(attribute):
                raise ValueError(
                    f"{type(self.model).__name__} {what}, so from_pretrained would not read the keys of its "
                    "state_dict. Save it to one file, without max_shard_size, or call surgery.undo and then "
                    "its save_pretrained"
                )

    def _without_obsolete(
        self, sources: Iterable[tuple[str, Source]], state: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Source]]:
        obsolete = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        for key, source in sources:
            if key in state or not any(re.search(pattern, key) for pattern in obsolete):
                yield key, source


class Diffusers(_HuggingFace, base="diffusers.models.modeling_utils.ModelMixin"):
    stem = "diffusion_pytorch_model"

    def describe(self, folder: Path) -> None:
        self.model.save_config(folder)

    def to_stored(self, state: Mapping[str, Tensor]) -> Iterable[Conversion]:
        self._check_plain()
        return super().to_stored(state)

    def from_stored(
        self, stored: Mapping[str, Source], state: Mapping[str, Tensor]
    ) -> Iterable[tuple[str, Source]]:
        renamed = dict(stored)
        if hasattr(self.model, "_fix_state_dict_keys_on_load"):
            self.model._fix_state_dict_keys_on_load(renamed)
        return self._without_obsolete(renamed.items(), state)


class Transformers(_HuggingFace, base="transformers.modeling_utils.PreTrainedModel"):
    def describe(self, folder: Path) -> None:
        from transformers.dynamic_module_utils import custom_object_save

        config = copy.deepcopy(self.model.config)
        config.dtype = str(self.model.dtype).removeprefix("torch.")
        config.architectures = [type(self.model).__name__.removeprefix("FSDP")]
        if self.model._auto_class is not None:
            custom_object_save(self.model, folder, config=config)
        config.save_pretrained(folder)
        if self.model.can_generate():
            self.model.generation_config.save_pretrained(folder)

    def is_never_stored(self, key: str) -> bool:
        return key in (self.model._keys_to_ignore_on_save or ())

    def to_stored(self, state: Mapping[str, Tensor]) -> Iterator[Conversion]:
        self._check_plain()
        ties = getattr(self.model, "all_tied_weights_keys", {})
        keys = [key for key in state if key not in ties or state.get(ties[key]) is not state[key]]
        if not _has_tables():
            yield from (Conversion([key]) for key in keys)
            return
        from transformers.core_model_loading import PrefixChange, dot_natural_key, rename_source_key

        # Those that from_pretrained has used, so that a checkpoint keeps its format.
        if (transforms := getattr(self.model, "_weight_conversions", None)) is None:
            transforms = [x for x in self._transforms(add_legacy=False) if not isinstance(x, PrefixChange)]
        renamings, converters = _by_kind([x.reverse_transform() for x in reversed(transforms)])
        groups: dict[str, _Packing] = {}
        for key in sorted(keys, key=dot_natural_key):
            target, pattern = rename_source_key(key, [], converters)
            if pattern is None:
                name, _ = rename_source_key(key, renamings, [])
                yield Conversion([key], partial(_named, name))
            else:
                groups.setdefault(target, _Packing(self.model, target, converters, renamings)).add(
                    key, pattern
                )
        yield from (Conversion([*packing.patterns], packing) for packing in groups.values())

    def from_stored(
        self, stored: Mapping[str, Source], state: Mapping[str, Tensor]
    ) -> Iterable[tuple[str, Source]]:
        return self._without_obsolete(
            self._adapted(stored, state) if _has_tables() else stored.items(), state
        )

    def _adapted(
        self, stored: Mapping[str, Source], state: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Source]]:
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        (renamings, converters), prefix = _by_kind(self._transforms()), self.model.base_model_prefix
        groups: dict[str, _Packing] = {}
        for key in sorted(stored, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if target not in state and key in state:
                yield key, stored[key]
            elif target not in state or pattern is None:
                yield target, stored[key]
            else:
                groups.setdefault(target, _Packing(self.model, target, converters)).add(key, pattern)
        for packing in groups.values():
            yield from converted(packing, {key: stored[key] for key in packing.patterns}).items()

    def _transforms(self, **options: Any) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        return list(get_model_conversion_mapping(self.model, **options))


@dataclass
class _Packing:
    """One use of one of transformers' ``converters``: the one that makes ``target``, among other tensors."""

    model: Any
    target: str
    converters: Sequence[Any]
    #: For the keys of the results.
    renamings: Sequence[Any] = ()
    #: By the key of each input, the converter's pattern that it has matched.
    patterns: dict[str, str] = field(default_factory=dict)

    def add(self, key: str, pattern: str) -> None:
        self.patterns[key] = pattern

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import rename_source_key

        by_pattern = {pattern: each for each in self.converters for pattern in each.source_patterns}
        converter = copy.deepcopy(by_pattern[next(iter(self.patterns.values()))])
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.target, key, pattern, tensors[key])
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {
            rename_source_key(key, [*self.renamings], [])[0]: x[0] if isinstance(x, list) else x
            for key, x in results.items()
        }


def _named(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    (tensor,) = tensors.values()
    return {name: tensor}


def _has_tables() -> bool:
    """They came with version 5."""
    return find_spec("transformers.core_model_loading") is not None


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that only rename, and those that convert values."""
    from transformers.core_model_loading import WeightConverter

    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    return [each for each in transforms if not isinstance(each, WeightConverter)], converters
