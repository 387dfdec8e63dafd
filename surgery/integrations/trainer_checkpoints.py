"""A ``Trainer``'s checkpoints, which any passes and ranks can go on from. Only ``prepare`` imports this."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_pt_utils import safe_globals
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from surgery.checkpoint import load_checkpoint, save_checkpoint
from surgery.comm.comparison import check_equal
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.integrations.accelerator import PROGRESS_FILE, ReplicaAccelerator
from surgery.integrations.mixins import overrides
from surgery.sharding.tensor import full_tensor
from surgery.training.state import has_split_weights, load_optimizer, save_optimizer, set_rng_state

_OPTIMIZER_FOLDER = "optimizer"


class CheckpointingTrainer(transformers.Trainer):
    """These methods take the place of the ``Trainer``'s, so they go behind those of a user's subclass."""

    accelerator: ReplicaAccelerator

    @overrides
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        world = Group.world()
        if resume_from_checkpoint is True:
            with failing_together(world):
                resume_from_checkpoint = _last_complete_checkpoint(Path(self.args.output_dir))
        if resume_from_checkpoint:
            resume_from_checkpoint = str(resume_from_checkpoint)
        name = Path(resume_from_checkpoint).name if resume_from_checkpoint else "none"
        check_equal({"the checkpoint": name}, world.ranks)
        if resume_from_checkpoint:
            self._check_batch_size(self.accelerator.read_progress(Path(resume_from_checkpoint)))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _check_batch_size(self, progress: dict[str, Any]) -> None:
        now = self.get_total_train_batch_size(self.args)
        if (before := progress.get("global_batch", now)) != now and not self.args.ignore_data_skip:
            raise ValueError(
                f"the checkpoint's steps took {before} samples, but with {self.accelerator.num_processes} "
                f"replicas they take {now}, so the run would skip or repeat samples. Change "
                "per_device_train_batch_size or gradient_accumulation_steps, or set ignore_data_skip=True"
            )

    @overrides
    def _save_checkpoint(self, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        with failing_together(Group.world()):
            if self.args.should_save:
                _clear(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"))
        super()._save_checkpoint(model, trial, *args, **kwargs)

    @overrides
    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        model, folder = self.model, Path(output_dir or self.args.output_dir)
        if not has_split_weights(model):
            super()._save(output_dir, state_dict)
        elif state_dict is not None or _is_adapted(model):
            weights = _adapter_weights(model) if state_dict is None else state_dict.items()
            super()._save(output_dir, {name: full_tensor(weight.detach()).cpu() for name, weight in weights})
        else:
            save_checkpoint(model, folder, max_shard_size="5GB")
            if self.args.should_save:
                processor = self.processing_class
                if processor is None:
                    processor = getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    @overrides
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not has_split_weights(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        save_optimizer(self.optimizer, Path(output_dir, _OPTIMIZER_FOLDER))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    @overrides
    def _save_rng_state(self, output_dir: str) -> None:
        batch = self.get_total_train_batch_size(self.args)
        self.accelerator.save_progress(Path(output_dir), self.args.save_on_each_node, global_batch=batch)

    @overrides
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if _is_adapted(self.model):
            with failing_together(Group.world()):
                super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:  # by name, since a subclass or a callback may have saved other tensors beside them
            folder = Path(resume_from_checkpoint)
            files = folder / SAFE_WEIGHTS_NAME, folder / SAFE_WEIGHTS_INDEX_NAME
            load_checkpoint(self.model, next(filter(Path.is_file, files), folder))

    @overrides
    def _load_best_model(self) -> None:
        CheckpointingTrainer._load_from_checkpoint(self, self.state.best_model_checkpoint)

    @overrides
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        with failing_together(Group.world()):
            if (folder / OPTIMIZER_NAME).exists() or not (folder / _OPTIMIZER_FOLDER).is_dir():
                super()._load_optimizer_and_scheduler(checkpoint)
            else:
                load_optimizer(self.optimizer, folder / _OPTIMIZER_FOLDER)
                self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))

    @overrides
    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder, accelerator = Path(checkpoint), self.accelerator
        if progress := accelerator.read_progress(folder):
            accelerator.restore_rng(progress)
            return
        with failing_together(Group.world()):  # a plain Trainer's processes were replicas
            names = f"rng_state_{accelerator.process_index}.pth", "rng_state.pth", "rng_state_0.pth"
            if file := next(filter(Path.is_file, map(folder.joinpath, names)), None):
                set_rng_state(_plain_rng_state(file, accelerator.device), accelerator.device)


def _clear(folder: Path) -> None:
    """What an earlier run has left there must not be taken for a part of the new checkpoint."""
    for name in TRAINER_STATE_NAME, OPTIMIZER_NAME, PROGRESS_FILE:
        (folder / name).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / _OPTIMIZER_FOLDER)


def _last_complete_checkpoint(folder: Path) -> Path:
    """The state is written last, so a job that was killed while saving has left none, or a part of it."""
    numbered = (x for x in folder.glob("checkpoint-*") if x.name.partition("-")[2].isdecimal())
    for checkpoint in sorted(numbered, key=lambda x: -int(x.name.partition("-")[2])):
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
            return checkpoint
    raise ValueError(f"there is no complete checkpoint in {folder}")


def _plain_rng_state(file: Path, device: torch.device) -> dict[str, Any]:
    """A process that was one of several has saved the state of every device of its node."""
    with safe_globals():
        state = torch.load(file, weights_only=True)
    generators = [state["cpu"]]
    if device.type != "cpu" and (own := state.get(device.type)) is not None:
        process = int(file.stem.rpartition("_")[2]) if isinstance(own, list) else None
        generators.append(own if process is None else own[process % len(own)])
    return {**state, "torch": generators}


def _is_adapted(model: nn.Module) -> bool:
    """Whether its checkpoints hold only PEFT's adapters."""
    return bool(getattr(model, "peft_config", None))


def _adapter_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """PEFT puts an adapter's name in the paths of its weights."""
    adapters = {*model.peft_config}  # type: ignore[misc]
    trained = {
        name for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad
    }
    for name, weight in model.state_dict().items():
        if name in trained or not adapters.isdisjoint(name.split(".")):
            yield name, weight
