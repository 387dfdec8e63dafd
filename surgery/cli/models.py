"""A model from a folder, a hub name or a function."""

import json
import re
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from surgery.demo import InputError
from surgery.rewrite.paths import resolve


def load_model(
    source: str, subfolder: str | None, dtype: torch.dtype | None, *, weights: bool = True
) -> tuple[nn.Module, Any]:
    """The model, and the inputs that its function returned with it, if any."""
    source = source.strip()
    path, function = Path(source).expanduser(), re.fullmatch(r"(.+):([\w.]+)(?:\(\))?", source)
    try:
        if function and not path.exists():
            model, inputs = _from_function(function[1], function[2], weights)
            return (model if dtype is None else model.to(dtype)), inputs
        if path.is_file() or (not path.exists() and source.startswith((".", "/", "~"))):
            raise InputError(f"{source!r} is not a folder, a hub name or module:function")
        source = str(path) if path.is_dir() else source
        return _from_checkpoint(source, subfolder or "", dtype or torch.float32, weights).eval(), None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"can't load {source!r}: {type(error).__name__}: {error}") from error


def _from_function(module: str, name: str, weights: bool) -> tuple[nn.Module, Any]:
    folder = Path.cwd()
    if module.endswith(".py"):
        if not (file := Path(module).expanduser().resolve()).is_file():
            raise InputError(f"there is no file {module!r}")
        folder, module = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    found = resolve(import_module(module), name)
    torch.manual_seed(0)
    with nullcontext() if weights else torch.device("meta"):
        result = found if isinstance(found, nn.Module) else found()
    model, inputs = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return an nn.Module or (module, inputs), not a {type(model).__name__}")
    return model, inputs


def _from_checkpoint(source: str, subfolder: str, dtype: torch.dtype, weights: bool) -> Any:
    """The config says which library and class it is for. No code from the checkpoint is run."""
    config = _config(source, subfolder)
    library = import_module("diffusers" if "_class_name" in config else "transformers")
    if library.__name__ == "diffusers":
        cls, precision = getattr(library, config["_class_name"]), {"torch_dtype": dtype}
    elif "model_type" in config:
        name = (config.get("architectures") or ["AutoModel"])[0]
        cls, precision = getattr(library, name, library.AutoModel), {"dtype": dtype}
    else:
        raise InputError(f"the config.json of {source!r} is neither diffusers' nor transformers'")
    if weights:
        variant = _variant(Path(source, subfolder))
        return cls.from_pretrained(
            source, subfolder=subfolder, use_safetensors=True, variant=variant, **precision
        )
    if library.__name__ == "transformers":
        config = library.AutoConfig.from_pretrained(source, subfolder=subfolder, trust_remote_code=False)
    with torch.device("meta"):
        return nn.Module.to(getattr(cls, "from_config", cls)(config), dtype)


def _variant(folder: Path) -> str | None:
    """The name in the weights' files, such as fp16, if the folder has none without one."""
    names = (re.sub(r"-\d+-of-\d+", "", file.name) for file in folder.glob("*.safetensors"))
    matches = (re.fullmatch(r"(?:diffusion_pytorch_)?model(?:\.(\w+))?\.safetensors", name) for name in names)
    return min((match[1] or "" for match in matches if match), default="") or None


def _config(source: str, subfolder: str) -> Any:
    if (config := _read(source, subfolder, "config.json")) is not None:
        return config
    if index := _read(source, "", "model_index.json"):
        parts = ", ".join(name for name, entry in index.items() if isinstance(entry, list) and all(entry))
        raise InputError(f"{source!r} is a pipeline: name one of its models with --subfolder ({parts})")
    raise InputError(f"{str(Path(source, subfolder))!r} has no config.json")


def _read(source: str, subfolder: str, name: str) -> Any:
    """The content of a JSON file in a folder or on the hub, or None if there is no such file."""
    file = Path(source, subfolder, name)
    if not Path(source).is_dir():
        from huggingface_hub import errors, hf_hub_download

        try:
            file = Path(hf_hub_download(source, name, subfolder=subfolder))
        except errors.LocalEntryNotFoundError as error:
            raise InputError(f"{source!r} is not a folder, and the hub did not give it: {error}") from error
        except errors.EntryNotFoundError:
            return None
    return json.loads(file.read_bytes()) if file.is_file() else None
