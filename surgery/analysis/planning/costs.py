"""The figures of a plan. ``RankCost`` is counted, and ``Estimate`` is modelled."""

from collections import Counter
from dataclasses import dataclass

from surgery.display.text import counted
from surgery.mesh.mesh import product
from surgery.rewrite.replicated import WholeTensor


@dataclass(frozen=True)
class RankCost:
    """What one rank computes, holds and sends in one call, or in one training step."""

    rank: int
    weight_bytes: int
    #: The most that tensors other than weights, their gradients and optimizer state take at once.
    peak_activation_bytes: int
    #: How far the kernels' own buffers raise that peak. It is modelled.
    workspace_bytes: int
    #: (Module path, operation) -> how often the rank gathers for lack of a rule.
    gathers: Counter[tuple[str, str]]
    flops: int = 0
    bytes_sent: int = 0
    messages_sent: int = 0
    bytes_received: int = 0
    messages_received: int = 0
    #: The model's own calls of torch, and how many of those have a sharded tensor among their arguments.
    torch_calls: int = 0
    sharded_calls: int = 0
    #: The collectives, sends and receives that it starts.
    collectives: int = 0
    #: The process groups that the passes make for it.
    communicators: int = 0
    #: What those take of the device's memory. It is modelled, and 0 without hardware.
    communicator_bytes: int = 0
    #: The largest tensors that are whole on every rank.
    replicated: tuple[WholeTensor, ...] = ()
    #: The weights' gradients, when the backward pass has ended.
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    #: The activations that it holds as the backward pass begins.
    saved_activation_bytes: int = 0
    #: What the gradients and the activations take by turns, since the ones grow as the others are freed.
    reused_bytes: int = 0
    #: How long it waits for messages that its arithmetic does not hide. Modelled, for training on hardware.
    exposed_seconds: float | None = None
    #: Its pipeline stage, if there are several.
    stage: int | None = None
    #: The share of the time in which it waits for other stages. It is modelled; without hardware, from flops.
    bubble: float = 0.0
    #: That time. It is 0 without hardware.
    bubble_seconds: float = 0.0

    @property
    def peak_bytes(self) -> int:
        kept = self.weight_bytes + self.optimizer_bytes + self.communicator_bytes
        changing = self.gradient_bytes + self.peak_activation_bytes - self.reused_bytes
        return kept + changing + self.workspace_bytes


@dataclass(frozen=True)
class Estimate:
    """The slowest rank's time on some hardware, and whether every rank's tensors fit."""

    compute_seconds: float
    communication_seconds: float
    fits: bool
    host_seconds: float = 0.0
    #: How long it waits for other pipeline stages.
    bubble_seconds: float = 0.0

    @property
    def device_seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds

    @property
    def busy_seconds(self) -> float:
        """The host queues work while the device does it, so the slower one sets the pace."""
        return max(self.device_seconds, self.host_seconds)

    @property
    def seconds(self) -> float:
        return self.busy_seconds + self.bubble_seconds


@dataclass(frozen=True)
class Candidate:
    """One way to run the job."""

    world_size: int
    #: For ``apply_passes``. None for the automatic mesh.
    mesh: dict[str, int] | None
    #: The ranks that were simulated, which may be a sample.
    ranks: tuple[RankCost, ...] = ()
    #: What the passes report of how they spread the call.
    notes: tuple[str, ...] = ()
    estimate: Estimate | None = None
    #: How many batches it takes at once, if each replica passes its own.
    replicas: int = 1

    @property
    def has_stages(self) -> bool:
        return any(rank.stage is not None for rank in self.ranks)

    @property
    def gathers(self) -> Counter[tuple[str, str]]:
        """For each fallback, the most times that any rank takes it."""
        most = Counter[tuple[str, str]]()
        for rank in self.ranks:
            most |= rank.gathers
        return most

    def most(self, figure: str) -> int:
        """The largest value on any rank of an attribute of ``RankCost``."""
        return max(int(getattr(rank, figure)) for rank in self.ranks)

    def preference(self) -> tuple[float, ...]:
        """A key that puts those that fit first, by time, and then the others by memory."""
        if self.estimate is None:
            return ()
        return 0 if self.estimate.fits else self.most("peak_bytes"), self.estimate.seconds / self.replicas

    def __str__(self) -> str:
        return mesh_name(self.world_size, self.mesh)


def mesh_name(world_size: int, mesh: dict[str, int] | None) -> str:
    if mesh is None or world_size == 1:
        return counted(world_size, "device")
    return product(mesh)
