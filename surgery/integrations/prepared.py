"""The loaders and schedulers that an ``Accelerator`` hands back once it works by replica."""

from collections.abc import Iterator
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from surgery.training.loader import ReplicaLoader


class PreparedLoader(ReplicaLoader):
    """It does what an ``Accelerator`` asks of its own loaders."""

    _is_accelerate_prepared = True

    def __init__(self, loader: DataLoader[Any], accelerator: Any, on_device: bool) -> None:
        config, count = accelerator.dataloader_config, accelerator.num_processes
        per_replica = not config.split_batches
        super().__init__(
            loader, accelerator._model, seed=config.data_seed, per_replica=per_replica, uneven=True
        )
        self.total_batch_size = self._batching.size
        self.batch_size = self.total_batch_size and -(-self.total_batch_size // count)
        self.use_stateful_dataloader = config.use_stateful_dataloader
        #: The batches that have been taken since the last backward pass, and if any was shared unevenly.
        self.unused, self.any_uneven = 0, False
        self._device, self._non_blocking = accelerator.device if on_device else None, config.non_blocking
        self._gradient_state = accelerator.gradient_state

    @property
    def end_of_dataloader(self) -> bool:
        return self.at_end

    @property
    def remainder(self) -> int:
        return sum(self.sizes) % self.total_batch_size if self.at_end and self.total_batch_size else -1

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def _batches(self, skipped: int = 0) -> Iterator[Any]:
        self._gradient_state._add_dataloader(self)
        self.unused, self.any_uneven = 0, False
        try:
            for batch in super()._batches(skipped):
                self.any_uneven = (self.unused > 0 and self.any_uneven) or len(set(self.sizes)) > 1
                self.unused += 1
                yield (
                    batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)
                )
        finally:
            if self._gradient_state.initialized:
                self._gradient_state._remove_dataloader(self)


class RestOfEpoch:
    """An epoch of ``loader`` without its first batches."""

    def __init__(self, loader: PreparedLoader, skipped: int) -> None:
        self._loader, self._skipped = loader, skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return max(len(self._loader) - self._skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        return self._loader._batches(self._skipped)


class PreparedScheduler(AcceleratedScheduler):
    """By accelerate's convention, a schedule moves on once for each batch that a process has taken."""

    def __init__(self, made: AcceleratedScheduler, batches: int) -> None:
        self.__dict__.update(vars(made), split_batches=True)
        self.repeats = batches if made.step_with_optimizer and not made.split_batches else 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self.repeats if self.gradient_state.sync_gradients else 1):
            if self.scheduler._step_count <= getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)
