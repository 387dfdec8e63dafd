"""transformers' ``Trainer``, with a replica wherever it means a process. Only ``prepare`` imports this.

The gradient is the mean over the replicas, and has to be that of one process. A model either divides its
summed loss by ``num_items_in_batch``, or ignores that and takes a mean. So a replica's loss is multiplied by
its *weight*, which is its share of the batch's labels, and its ``num_items_in_batch`` by the same factor.
That is right for both kinds.
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_pt_utils import LengthGroupedSampler

from surgery.checkpoint import load_checkpoint, save_checkpoint
from surgery.comm.collectives import all_reduce
from surgery.comm.comparison import check_equal
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.integrations.accelerator import ReplicaAccelerator, adopt_accelerator, weighted
from surgery.integrations.mixins import assigned, missing_methods, mix_in, overrides
from surgery.sharding.tensor import full_tensor
from surgery.training.state import has_split_weights, load_optimizer, save_optimizer

_OPTIMIZER_FOLDER = "optimizer"
_IGNORED_LABEL = -100
#: By argument, why it must be off.
_REFUSED = {
    "deepspeed": "it would split the model too, and shard_weights splits the weights",
    "fsdp": "it would split the model too, and shard_weights splits the weights",
    "auto_find_batch_size": "a rank that runs out of memory would start again without the others",
    "enable_jit_checkpoint": "the ranks must save together, and a signal reaches them at different steps",
    "use_liger_kernel": "it replaces the model's layers after the passes",
}
#: Those that decide which collectives a rank makes.
_SAME_ON_ALL_RANKS = (
    "gradient_accumulation_steps",
    "max_steps",
    "num_train_epochs",
    "learning_rate",
    "logging_steps",
    "eval_steps",
    "save_steps",
)


def adopt_trainer(trainer: Any) -> None:
    world, args = Group.world(), trainer.args
    with failing_together(world):
        _check_trainer(trainer)
    check_equal({name: repr(getattr(args, name)) for name in _SAME_ON_ALL_RANKS}, world.ranks)
    adopt_accelerator(trainer.accelerator, trainer.model)
    mix_in(trainer, ReplicaTrainer)
    args.average_tokens_across_devices = False  # or the Trainer would count and scale by rank
    gather = trainer.accelerator.gather_for_metrics
    trainer.gather_function = partial(gather, use_gather_object=args.eval_use_gather_object)


def _check_trainer(trainer: Any) -> None:
    args = trainer.args
    if missing := missing_methods(ReplicaTrainer):
        raise RuntimeError(
            f"transformers {transformers.__version__} is not supported: it has no {missing[0]}"
        )
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"{name} can't be used with passes: {reason}")
    if trainer.model_init is not None:
        raise ValueError("model_init would replace the model that has the passes: give the Trainer model=")
    if args.n_gpu > 1:
        raise ValueError(
            "one process with several GPUs means nn.DataParallel: start the script with torchrun"
        )
    if re.search("lomo|layerwise", name := str(getattr(args.optim, "value", args.optim))):
        raise ValueError(
            f"the optimizer {name} steps during backward, before the ranks' gradients are summed"
        )
    if args.train_sampling_strategy == "batch_rebalance":
        raise ValueError("batch_rebalance deals out the samples by rank: use group_by_length")
    ReplicaAccelerator.check_shared_folder(args.save_on_each_node and has_split_weights(trainer.model))


class ReplicaTrainer(transformers.Trainer):
    accelerator: ReplicaAccelerator
    #: For each batch that is being counted, this replica's number of samples. None if that is unknown.
    _samples: Sequence[int | None] = ()
    #: For each batch that has been counted and not yet run, its weight and whether it is this replica's own.
    _pending: deque[tuple[Tensor, bool]] | None = None
    _is_own_batch = True
    #: Whether an evaluation has yet to gather the latest batch's loss, which it gathers first.
    _loss_is_next = False
    gather_function: Any

    @overrides
    def get_total_train_batch_size(self, args: Any) -> int:
        batches = 1 if self.accelerator.split_batches else self.accelerator.num_processes
        return int(self._train_batch_size * args.gradient_accumulation_steps * batches)

    @overrides
    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_global_batches(super()._get_train_sampler(*args, **kwargs))

    @overrides
    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_global_batches(super()._get_eval_sampler(*args, **kwargs))

    def _for_global_batches(self, sampler: Any) -> Any:
        if isinstance(sampler, LengthGroupedSampler) and not self.accelerator.split_batches:
            sampler.batch_size *= self.accelerator.num_processes
        return sampler

    @overrides
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    @overrides
    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        def noting() -> Iterator[Any]:
            while (batch := next(epoch_iterator, None)) is not None:
                samples.append(self._own_samples())
                yield batch

        samples: list[int | None] = []
        with assigned(self, _samples=samples):
            return super().get_batch_samples(noting(), *args, **kwargs)

    def _own_samples(self) -> int | None:
        loader = self.accelerator.active_loader
        return None if loader is None else loader.sizes[loader.replica.index]

    @overrides
    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The mean over the replicas. The same collective gives the weights, and nothing waits for it."""
        count, across = super()._get_num_items_in_batch, self.accelerator.across
        if across.size == 1 or not batch_samples:
            return count(batch_samples, device)
        items = [count([batch], device) for batch in batch_samples]
        samples = self._samples or [None] * len(items)
        own = torch.stack([_size_of(*each, device) for each in zip(batch_samples, items, samples)])
        totals = all_reduce(own, across)
        weights = torch.where(totals > 0, own * across.size / totals, 1)
        self._pending = deque(zip(weights, (number != 0 for number in samples)))
        return None if items[0] is None else totals.sum() / across.size

    @overrides
    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not self._pending:
            return super().training_step(model, inputs, num_items_in_batch)
        weight, self._is_own_batch = self._pending.popleft()
        with assigned(self.accelerator, loss_weight=weight):
            return weighted(super().training_step(model, inputs, _scaled(num_items_in_batch, weight)), weight)

    @overrides
    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """It repeats a batch's loss for each sample, and under ``split_batches`` a replica has only some."""
        size = getattr(dataloader, "batch_size", None) or self.args.per_device_eval_batch_size
        if self.gather_function == self.accelerator.gather:  # as a Seq2SeqTrainer sets it
            self.gather_function = self._gather_without_repeats
        with assigned(self.args, per_device_eval_batch_size=size):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _gather_without_repeats(self, tensors: Any) -> Any:
        """What ``gather`` gives one process: a whole batch's worth of losses, and each sample once."""
        is_loss, self._loss_is_next = self._loss_is_next, False
        return self.accelerator.gather(tensors) if is_loss else self.accelerator.gather_for_metrics(tensors)

    @overrides
    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Every replica reports the global batch's loss."""
        across = self.accelerator.across
        if across.size == 1:
            return super().prediction_step(model, inputs, *args, **kwargs)
        with assigned(self, _samples=[self._own_samples()], _pending=None):
            items = self._get_num_items_in_batch([inputs], self.args.device)
            assert self._pending
            weight, _ = self._pending.pop()
        with assigned(self, _get_num_items_in_batch=lambda *_: _scaled(items, weight)):
            loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        self._loss_is_next = loss is not None
        return None if loss is None else all_reduce(weighted(loss, weight), across) / across.size, *others

    @overrides
    def _track_num_input_tokens(self, inputs: Any) -> None:
        if not self._is_own_batch:
            inputs = {name: x[:0] if isinstance(x, Tensor) and x.ndim else x for name, x in inputs.items()}
        super()._track_num_input_tokens(inputs)

    @overrides
    def floating_point_ops(self, inputs: Any) -> float:
        """This rank's part, since the Trainer sums over the ranks."""
        ranks = self.args.world_size / self.accelerator.num_processes
        return float(super().floating_point_ops(inputs) * self._is_own_batch / ranks)

    @overrides
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        world = Group.world()
        if resume_from_checkpoint is True:
            with failing_together(world):
                resume_from_checkpoint = _last_complete_checkpoint(Path(self.args.output_dir))
        if resume_from_checkpoint:
            resume_from_checkpoint = str(resume_from_checkpoint)
            check_equal({"the checkpoint": Path(resume_from_checkpoint).name}, world.ranks)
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
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with failing_together(Group.world()):  # so no rank goes on before the first has written the state
            super()._save_checkpoint(*args, **kwargs)

    @overrides
    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        model, folder = self.model, Path(output_dir or self.args.output_dir)
        if state_dict is not None or not has_split_weights(model):
            with failing_together(Group.world()):
                super()._save(output_dir, state_dict)
        elif _is_adapted(model):
            adapters = {name: full_tensor(weight.detach()).cpu() for name, weight in _adapter_weights(model)}
            self._save(output_dir, adapters)
        else:
            save_checkpoint(model, folder, max_shard_size="5GB")
            with failing_together(Group.world()):
                if self.args.should_save:
                    processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
                    if processor is not None:
                        processor.save_pretrained(folder)
                    torch.save(self.args, folder / TRAINING_ARGS_NAME)

    @overrides
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if is_split := has_split_weights(self.model):
            save_optimizer(self.optimizer, Path(output_dir, _OPTIMIZER_FOLDER))
        with failing_together(Group.world()):
            if not is_split:
                super()._save_optimizer_and_scheduler(output_dir)
            elif self.args.should_save:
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
        else:
            load_checkpoint(self.model, resume_from_checkpoint)

    @overrides
    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    @overrides
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (folder := Path(checkpoint, _OPTIMIZER_FOLDER)).is_dir():
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            load_optimizer(self.optimizer, folder)
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    @overrides
    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None and (progress := self.accelerator.read_progress(Path(checkpoint))):
            self.accelerator.restore_rng(progress)
        else:
            super()._load_rng_state(checkpoint)


def _size_of(batch: Any, items: Any, samples: int | None, device: torch.device) -> Tensor:
    """What this replica's loss is a sum or a mean over: its labels, or else its samples."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if items is None and isinstance(labels, Tensor):
        items = labels.ne(_IGNORED_LABEL).sum()
    if isinstance(items, Tensor) and samples != 0:
        return items.to(device, torch.int64)
    return torch.full((), 1 if samples is None else samples, dtype=torch.int64, device=device)


def _scaled(items: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if items is None else items * torch.where(weight > 0, weight, 1)


def _last_complete_checkpoint(folder: Path) -> Path:
    """The state is written last, so a job that was killed while saving has left none."""
    states = folder.glob(f"checkpoint-*/{TRAINER_STATE_NAME}")
    steps = {int(step): x.parent for x in states if (step := x.parent.name.partition("-")[2]).isdecimal()}
    if not steps:
        raise ValueError(f"there is no complete checkpoint in {folder}")
    return steps[max(steps)]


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
