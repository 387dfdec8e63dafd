"""accelerate's ``Accelerator``, with a replica wherever it means a process. Only ``prepare`` imports this."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from surgery._files import replacing
from surgery._reducers import no_sync
from surgery._tree import find
from surgery.checkpoint import load_checkpoint, save_checkpoint
from surgery.comm.collectives import all_reduce
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.comm.host import gather_numbers
from surgery.integrations.mixins import assigned, missing_methods, mix_in, overrides
from surgery.integrations.prepared import PreparedLoader, PreparedScheduler, RestOfEpoch
from surgery.training.gathering import gather_objects, gather_rows
from surgery.training.loader import ReplicaLoader
from surgery.training.replicas import LOCAL_BATCHES, Replica, local_batch_step, spreading_steps
from surgery.training.state import (
    has_split_weights,
    load_optimizer,
    rng_state,
    save_optimizer,
    set_rng_state,
)

#: What a checkpoint has for each replica, and the seeds and epochs of the loaders.
PROGRESS_FILE = "replicas.pt"
_OTHER_ENGINES = {
    "DEEPSPEED": "DeepSpeed",
    "FSDP": "the FSDP plugin",
    "MEGATRON_LM": "Megatron-LM",
    "XLA": "XLA",
}


def adopt_accelerator(accelerator: Any, model: nn.Module | None) -> None:
    with failing_together(Group.world()):
        check_accelerator(accelerator)
    replica = None if model is None else _replica_for(accelerator, model)
    mix_in(accelerator, ReplicaAccelerator)
    if replica is not None:
        accelerator._join(model, replica)


def check_accelerator(accelerator: Any) -> None:
    if missing := missing_methods(ReplicaAccelerator):
        raise RuntimeError(f"accelerate {accelerate.__version__} is not supported: it has no {missing[0]}")
    if engine := _OTHER_ENGINES.get(accelerator.distributed_type.name):
        raise ValueError(f"{engine} would split the model too. Turn it off: shard_weights splits the weights")
    if accelerator.parallelism_config is not None:
        raise ValueError("a parallelism_config would split the model too. Give apply_passes a mesh= instead")
    if accelerator.mixed_precision == "fp8":
        raise ValueError("fp8 replaces the model's layers after the passes: use bf16")
    if accelerator.dispatch_batches:
        raise ValueError("dispatch_batches gives each rank different samples. Leave it unset")
    if (known := accelerator.state.num_processes) != (ranks := Group.world().size):
        raise ValueError(
            f"the job has {ranks} ranks, but accelerate sees {known}. On CPUs, give "
            "TrainingArguments use_cpu=True and ddp_backend='gloo', or Accelerator cpu=True"
        )
    is_used = accelerator._models or accelerator._dataloaders or accelerator._schedulers
    if is_used and not isinstance(accelerator, ReplicaAccelerator):
        raise ValueError("call prepare before the accelerator prepares a model, a loader or a scheduler")


def _replica_for(accelerator: Any, model: nn.Module) -> Replica:
    replica, step = Replica.of(model), local_batch_step(model)
    with failing_together(Group.world()):
        if replica.count > (step.mesh.sizes.get("data", 1) if step else 1):
            raise ValueError(
                f"the ranks hold {replica.count} copies of the model, and no pass averages their gradients. "
                f"Apply the passes first, on a mesh of all ranks, with {LOCAL_BATCHES} among them"
            )
        if step and replica.count > 1:
            inside = {*step.model.parameters()}
            for name, weight in model.named_parameters():
                if weight.requires_grad and weight not in inside:
                    raise ValueError(f"data_parallel would not average {name}: apply it to the whole model")
        if accelerator.scaler is not None and has_split_weights(model):
            raise ValueError(
                "fp16's loss scaler would see only this rank's shards of the gradients: use bf16"
            )
    return replica


class ReplicaAccelerator(accelerate.Accelerator):
    _model: nn.Module | None = None
    _replica: Replica | None = None
    #: The ranks that have this one's place in each replica.
    across: Group
    #: If set, ``backward`` takes it in place of the loader's weight.
    loss_weight: Tensor | None = None
    backward_passes = 0
    flag_tensor: Tensor | None
    _has_counted = False

    def _join(self, model: nn.Module, replica: Replica) -> None:
        step = local_batch_step(model)
        self._model, self._replica = model, replica
        self.across = step.mesh.group("data") if step else Group.alone()

    def _join_first_of(self, objects: tuple[Any, ...]) -> None:
        models = [x for x in objects if isinstance(x, nn.Module)]
        if self._model is None and models:
            model = next(filter(spreading_steps, models), models[0])
            self._join(model, _replica_for(self, model))

    @property
    def replica(self) -> Replica:
        if self._replica is None:
            raise RuntimeError("the replicas depend on the model's passes: call prepare(accelerator, model)")
        return self._replica

    @property
    def num_processes(self) -> int:
        return self.replica.count

    @property
    def process_index(self) -> int:
        return self.replica.index

    @property
    def is_last_process(self) -> bool:
        return bool(self.state.is_last_process)

    @property
    def active_loader(self) -> PreparedLoader | None:
        loader = self.gradient_state.active_dataloader
        return loader if isinstance(loader, PreparedLoader) else None

    @overrides
    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._join_first_of(args)
        return super().prepare(*args, **kwargs)

    @overrides
    def _prepare_one(self, obj: Any, first_pass: bool = False, device_placement: Any = None) -> Any:
        if first_pass and isinstance(obj, ReplicaLoader):
            return self.prepare_data_loader(obj)
        return super()._prepare_one(obj, first_pass, device_placement)

    @overrides
    def prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        """``evaluation_mode`` only leaves out DDP, which a model without passes still needs."""
        self._join_first_of((model,))
        has_passes = bool(spreading_steps(model))
        is_trained = any(weight.requires_grad for weight in model.parameters())
        if (
            has_passes
            and is_trained
            and model is not self._model
            and _replica_for(self, model) != self.replica
        ):
            raise ValueError("the models that one accelerator trains must have the same replicas")
        return super().prepare_model(model, device_placement, evaluation_mode or has_passes)

    @overrides
    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        if not isinstance(data_loader, PreparedLoader):
            on_device = self.device_placement if device_placement is None else device_placement
            data_loader = PreparedLoader(data_loader, self, on_device)
        if data_loader not in self._dataloaders:
            self._dataloaders.append(data_loader)
        return data_loader

    @overrides
    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not isinstance(made := super().prepare_scheduler(scheduler), PreparedScheduler):
            made = self._schedulers[-1] = PreparedScheduler(made, self.num_processes)
        return made

    @overrides
    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, PreparedLoader):
            return RestOfEpoch(dataloader, num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    @overrides
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        place = {"num_processes": self.num_processes, "process_index": self.process_index}
        state = SimpleNamespace(device=self.device, **place)
        return accelerate.PartialState.split_between_processes(state, inputs, apply_padding)

    @overrides
    def no_sync(self, model: nn.Module) -> Any:
        return no_sync(model) if spreading_steps(model) else super().no_sync(model)

    @overrides
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """If the replicas' shares of a batch are unequal, ``loss`` must be the mean over this one's."""
        weight, loader = self.loss_weight, self.active_loader
        if weight is None and loader is not None and loader.any_uneven:
            if loader.unused > 1 or self._has_counted:
                raise ValueError(
                    f"{self.num_processes} replicas can't share a batch equally. backward makes up for that "
                    "only if the loss is a mean over the latest batch, but this loop reads ahead or sums "
                    "counts over the replicas. Give the loader drop_last=True"
                )
            weight = torch.full((), loader.weight, device=loss.device)
        if loader is not None:
            loader.unused = 0
        self._has_counted = False
        self.backward_passes += 1
        super().backward(loss if weight is None else weighted(loss, weight), **kwargs)

    @overrides
    def gather(self, tensor: Any) -> Any:
        self._note_counts(tensor)
        return recursively_apply(partial(gather_rows, group=self.across), tensor, error_on_other_type=True)

    @overrides
    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            if reduction == "max":
                return gather_rows(own.unsqueeze(0), self.across).amax(0)
            total = all_reduce(own.detach(), self.across)
            total = total / self.num_processes if reduction == "mean" else total
            return total if scale == 1 else total * scale

        self._note_counts(tensor)
        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def _note_counts(self, tensors: Any) -> None:
        if torch.is_grad_enabled() and (loader := self.active_loader) is not None and loader.unused:
            self._has_counted |= any(
                x.numel() == 1 and not x.is_floating_point() for x in find(Tensor, tensors)
            )

    @overrides
    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not use_gather_object and _is_all_tensors(input_data):
            return recursively_apply(
                lambda x: gather_rows(self._real(torch.atleast_1d(x)), self.across), input_data
            )
        if self.state.num_processes == 1:
            return self._real(input_data) if isinstance(input_data, (list, Tensor)) else input_data
        return [item for own in gather_objects(self._real(list(input_data)), self.across) for item in own]

    def _real(self, rows: Any) -> Any:
        """Without a repeated sample, or the rows that ``loss.repeat(batch_size)`` adds to a short batch."""
        if (loader := self.active_loader) is None:
            return rows
        own = loader.sizes[self.process_index]
        return rows[:own] if not own or len(rows) == loader.batch_size else rows

    @overrides
    def check_trigger(self) -> bool:
        """Any rank may have set it."""
        is_set, self.flag_tensor = self.flag_tensor is not None and bool(self.flag_tensor), None
        return any(flag for (flag,) in gather_numbers([is_set], Group.world()))

    @overrides
    def save_model(
        self,
        model: nn.Module,
        save_directory: Any,
        max_shard_size: Any = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        if not has_split_weights(model):
            super().save_model(model, save_directory, max_shard_size, safe_serialization)
        elif not safe_serialization:
            raise ValueError("split weights are saved as safetensors: leave safe_serialization on")
        else:
            save_checkpoint(self._bare(model), save_directory, max_shard_size=max_shard_size)

    @overrides
    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_split = any(map(has_split_weights, self._models))
        on_each_node = self.project_configuration.save_on_each_node
        self.check_shared_folder(is_split and on_each_node)

        def begin(models: Any, weights: Any, name: str) -> None:
            """The folder may hold an earlier checkpoint, which is about to be mixed with this one."""
            self._write_progress(Path(name), on_each_node, {"is_partial": True})

        hidden = assigned(self, _models=[], _optimizers=[]) if is_split else nullcontext()
        with hidden, self.register_save_state_pre_hook(begin), failing_together(Group.world()):
            folder = Path(super().save_state(output_dir, *args, **kwargs))
        for number, model in enumerate(self._models if is_split else ()):
            save_checkpoint(self._bare(model), folder / f"model_{number}", max_shard_size="10GB")
        for number, optimizer in enumerate(self._optimizers if is_split else ()):
            save_optimizer(optimizer, folder / f"optimizer_{number}")
        loaders = [loader.state_dict() for loader in self._dataloaders]
        progress = {"step": self.step, "loaders": loaders, "repeats": [x.repeats for x in self._schedulers]}
        self.save_progress(folder, on_each_node, is_split=is_split, **progress)
        return folder

    @overrides
    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        folders, sources = [], list[Path]()

        def take_over(models: list[nn.Module], name: str) -> None:
            """accelerate finds the folder, and then loads the models and optimizers that this leaves it."""
            folders.append(folder := Path(name))
            self._check_progress(folder, progress := _progress_in(folder))
            if progress.get("is_split"):
                sources.extend(folder / f"model_{number}" for number in range(len(models)))
                self._optimizers.clear()
            elif any(map(has_split_weights, models)) and (folder / "model.safetensors").exists():
                sources.extend(folder / f"model{f'_{n}' * bool(n)}.safetensors" for n in range(len(models)))
            del models[: len(sources)]

        with (
            assigned(self, _optimizers=[*self._optimizers]),
            self.register_load_state_pre_hook(take_over),
            failing_together(Group.world()),
        ):
            super().load_state(input_dir, *args, **kwargs)
        (folder,) = folders
        for model, source in zip(self._models, sources):
            load_checkpoint(self._bare(model), source)
        progress = self.read_progress(folder)
        for number, optimizer in enumerate(self._optimizers if progress.get("is_split") else ()):
            load_optimizer(optimizer, folder / f"optimizer_{number}")
        if progress:
            self.restore_rng(progress)
            self.step = progress["step"]
            for loader, state in zip(self._dataloaders, progress["loaders"]):
                # Unless the loader is stateful, the loop skips the batches itself.
                loader.load_state_dict(state if loader.use_stateful_dataloader else {**state, "samples": 0})

    def _check_progress(self, folder: Path, progress: dict[str, Any]) -> None:
        if progress.get("is_partial"):
            raise ValueError(f"save_state did not finish writing {folder}: load an earlier checkpoint")
        for scheduler, before in zip(self._schedulers, progress.get("repeats", ())):
            if scheduler.repeats != before:
                raise ValueError(
                    f"a prepared scheduler steps once for each replica, which was {before} times and is "
                    f"{scheduler.repeats} now, so its schedule would change. To resume on any number of "
                    "replicas, start the run with split_batches=True, or leave the scheduler unprepared"
                )

    def save_progress(self, folder: Path, on_each_node: bool, **more: Any) -> None:
        """Write each replica's RNG state, and ``more``. Every rank calls this, and waits for the file."""
        states = gather_objects(rng_state(self.device), self.across)
        self._write_progress(folder, on_each_node, {"rng": states, **more})

    def _write_progress(self, folder: Path, on_each_node: bool, progress: dict[str, Any]) -> None:
        with failing_together(Group.world()):
            if self.is_local_main_process if on_each_node else self.is_main_process:
                with replacing(folder / PROGRESS_FILE) as file:
                    torch.save(progress, file)

    def read_progress(self, folder: Path) -> dict[str, Any]:
        """It is empty for a checkpoint that was saved without ``prepare``."""
        with failing_together(Group.world()):
            return _progress_in(folder)

    def restore_rng(self, progress: dict[str, Any]) -> None:
        set_rng_state(progress["rng"][self.process_index % len(progress["rng"])], self.device)

    @staticmethod
    def check_shared_folder(split_on_each_node: bool) -> None:
        if split_on_each_node:
            raise ValueError("split weights need a folder that all nodes share: turn save_on_each_node off")

    def _bare(self, model: nn.Module) -> nn.Module:
        bare: nn.Module = self.unwrap_model(model, keep_torch_compile=False)
        return bare


def weighted(loss: Tensor, weight: Tensor) -> Tensor:
    """A mean over no labels is NaN, and counts for nothing."""
    return torch.where(weight > 0, loss * weight, 0)


def _progress_in(folder: Path) -> dict[str, Any]:
    path = folder / PROGRESS_FILE
    return dict(torch.load(path, weights_only=True)) if path.exists() else {}


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda x: x, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
