"""transformers' ``Trainer``, with a replica wherever it means a process. Only ``prepare`` imports this.

The gradient is the mean over the replicas, and has to be that of one process. A model either divides its
summed loss by ``num_items_in_batch``, or ignores that and takes a mean. So a replica's loss is multiplied by
its *weight*, which is its share of the batch's labels, and its ``num_items_in_batch`` by the same factor.
That is right for both kinds.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer_pt_utils import LengthGroupedSampler

from surgery.comm.collectives import all_reduce
from surgery.comm.comparison import check_equal
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.comm.host import gather_numbers
from surgery.integrations.accelerator import ReplicaAccelerator, adopt_accelerator, weighted
from surgery.integrations.mixins import assigned, missing_methods, mix_in, overrides
from surgery.integrations.trainer_checkpoints import CheckpointingTrainer
from surgery.training.replicas import local_batch_step
from surgery.training.state import has_split_weights

#: What a callback can ask for.
_REQUESTS = "should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log"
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
    mix_in(trainer, ReplicaTrainer, behind=CheckpointingTrainer)
    args.average_tokens_across_devices = False  # or the Trainer would count and scale by rank
    trainer.gather_function = trainer._gather_for_metrics


def _check_trainer(trainer: Any) -> None:
    args = trainer.args
    if missing := missing_methods(ReplicaTrainer) + missing_methods(CheckpointingTrainer):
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
    step, has_inputs = local_batch_step(trainer.model), "inputs" in args.include_for_metrics
    if args.batch_eval_metrics and has_inputs and step and step.mesh.sizes.get("data", 1) > 1:
        raise ValueError(
            "with batch_eval_metrics, compute_metrics would get only one replica's inputs: "
            'turn that off, or take "inputs" out of include_for_metrics'
        )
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
    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._check_divided(super().get_train_dataloader(*args, **kwargs))

    def _check_divided(self, loader: Any) -> Any:
        if self.accelerator.num_processes > 1 and not getattr(loader, "_is_accelerate_prepared", False):
            raise TypeError(
                f"the Trainer's {type(loader).__name__} is not divided among the replicas. Make the "
                "DataLoader that one process would use, and return self.accelerator.prepare(loader)"
            )
        return loader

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
        items = sizes = [count([batch], device) for batch in batch_samples]
        if items[0] is None:  # the model takes a mean, over the labels that the Trainer would have counted
            with assigned(self, model_accepts_loss_kwargs=True):
                sizes = [
                    transformers.Trainer._get_num_items_in_batch(self, [x], device) for x in batch_samples
                ]
        samples = self._samples or [None] * len(items)
        own = torch.stack([_size_of(*each, device) for each in zip(sizes, samples)])
        totals = all_reduce(own, across)
        weights = torch.where(totals > 0, own * across.size / totals, 1)
        self._pending = deque(zip(weights, (number != 0 for number in samples)))
        return None if items[0] is None else totals.sum() / across.size

    @overrides
    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not self._pending:
            return super().training_step(model, inputs, num_items_in_batch)
        weight, self._is_own_batch = self._pending.popleft()
        before = self.accelerator.backward_passes
        with assigned(self.accelerator, loss_weight=weight):
            loss = super().training_step(model, inputs, _scaled(num_items_in_batch, weight))
        if self.accelerator.backward_passes == before:
            raise RuntimeError(
                "training_step must call self.accelerator.backward(loss) in place of loss.backward(), "
                "so that each replica's loss counts by its share of the batch"
            )
        return weighted(loss, weight)

    @overrides
    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """It repeats a batch's loss for each sample, and under ``split_batches`` a replica has only some."""
        self._check_divided(dataloader)
        size = getattr(dataloader, "batch_size", None) or self.args.per_device_eval_batch_size
        if self.gather_function == self.accelerator.gather:  # as a Seq2SeqTrainer sets it
            self.gather_function = self._gather_without_repeats
        elif self.gather_function == self.accelerator.gather_for_metrics:  # as each evaluation leaves it
            self.gather_function = self._gather_for_metrics
        with assigned(self.args, per_device_eval_batch_size=size):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _gather_for_metrics(self, values: Any) -> Any:
        """Tensors stay tensors, as in one process. As objects, the Trainer would keep only some rows."""
        as_objects = self.args.eval_use_gather_object and isinstance(values, list)
        return self.accelerator.gather_for_metrics(values, use_gather_object=as_objects)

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
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """A callback that watches the clock or a file asks on some ranks only."""
        is_asked = self._agree_on_control()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_asked:  # so the callbacks have run again
            self._agree_on_control()

    def _agree_on_control(self) -> bool:
        """What any rank asks for, all do. Returns whether there is anything."""
        asked = gather_numbers([bool(getattr(self.control, name)) for name in _REQUESTS], Group.world())
        for name, flags in zip(_REQUESTS, zip(*asked)):
            setattr(self.control, name, any(flags))
        return any(map(any, asked))

    @overrides
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with failing_together(Group.world()):  # so no rank goes on before the first has written the state
            super()._save_checkpoint(*args, **kwargs)

    @overrides
    def _save(self, *args: Any, **kwargs: Any) -> None:
        with failing_together(Group.world()):
            super()._save(*args, **kwargs)

    @overrides
    def _save_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with failing_together(Group.world()):
            super()._save_optimizer_and_scheduler(*args, **kwargs)


def _size_of(items: Any, samples: int | None, device: torch.device) -> Tensor:
    """What this replica's loss is a sum or a mean over: its items, or else its samples."""
    if isinstance(items, Tensor) and samples != 0:
        return items.to(device, torch.float32).reshape(())
    size = samples if items is None or samples == 0 else items
    return torch.full((), 1 if size is None else size, dtype=torch.float32, device=device)


def _scaled(items: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if items is None else items * torch.where(weight > 0, weight, 1)
