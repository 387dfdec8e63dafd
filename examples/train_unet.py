"""Train a 3D U-Net on volumes that no rank holds whole: torchrun --nproc-per-node 2 examples/train_unet.py

The folder --data has pairs of files of one shape (depth, height, width): NAME.image.npy with intensities and
NAME.label.npy with classes. If there is no such folder, it is made and filled with noisy balls.
Run the same command again to go on from the last checkpoint, on any number of ranks.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, Dataset

import surgery
from surgery.training import ReplicaLoader


def convolutions(inputs, outputs):
    return nn.Sequential(
        *(nn.Conv3d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()),
        *(nn.Conv3d(outputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()),
    )


class UNet(nn.Module):
    """An ordinary one, which knows nothing of ranks. Sizes must be multiples of 4."""

    def __init__(self, channels, classes):
        super().__init__()
        widths = [channels, 2 * channels, 4 * channels]
        self.down = nn.ModuleList(map(convolutions, [1, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in widths[1::-1])
        self.merge = nn.ModuleList(convolutions(2 * width, width) for width in widths[1::-1])
        self.head = nn.Conv3d(channels, classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Slabs(Dataset):
    """Part ``index`` of ``count`` of each volume's width. Only that is read from the file."""

    def __init__(self, folder, index, count):
        self.images, self.index, self.count = sorted(folder.glob("*.image.npy")), index, count

    def __len__(self):
        return len(self.images)

    def __getitem__(self, number):
        path = str(self.images[number])
        image, label = (np.load(x, mmap_mode="r") for x in (path, path.replace(".image.npy", ".label.npy")))
        if random.random() < 0.5:  # the ranks of a replica draw the same, so their slabs fit together
            image, label = image[..., ::-1], label[..., ::-1]
        own = slice(*(image.shape[-1] * at // self.count for at in (self.index, self.index + 1)))
        slab = torch.from_numpy(image[None, ..., own].astype(np.float32)) * random.uniform(0.8, 1.2)
        return slab, torch.from_numpy(label[..., own].astype(np.int64))


def write_balls(folder, count=10, size=32):
    folder.mkdir(parents=True)
    chance, grid = np.random.default_rng(0), np.indices([size] * 3).transpose(1, 2, 3, 0)
    for number in range(count):
        label = np.linalg.norm(grid - chance.uniform(size / 4, 3 * size / 4, 3), axis=-1) < size / 4
        np.save(folder / f"{number}.image.npy", np.float32(label + chance.normal(size=label.shape)))
        np.save(folder / f"{number}.label.npy", np.uint8(label))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="volumes", type=Path)
    parser.add_argument("--output", default="unet", type=Path)
    parser.add_argument("--channels", default=8, type=int)
    parser.add_argument("--classes", default=2, type=int)
    parser.add_argument("--batch", default=2, type=int, help="the volumes in a step, over all replicas")
    parser.add_argument("--replicas", default=1, type=int, help="the ranks of each share its volumes")
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--save-every", default=10, type=int)
    options = parser.parse_args()

    device = surgery.init()
    mesh = surgery.Topology(data=options.replicas, width=-1)
    if mesh.is_main and not options.data.exists():
        write_balls(options.data)
    mesh.barrier()

    torch.manual_seed(0)
    model = UNet(options.channels, options.classes).to(device)
    passes = [("data_parallel", {"batch": "local"}), "patch_conv3d", ("place_output", {"on": "distributed"})]
    surgery.apply_passes(model, passes, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-6)
    slabs = Slabs(options.data, mesh.rank("width"), mesh.size("width"))
    if len(slabs) < options.batch:
        parser.error(f"{options.data} has {len(slabs)} volumes, which is less than --batch")
    loader = ReplicaLoader(DataLoader(slabs, options.batch, shuffle=True, drop_last=True), model)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader, "losses": losses}

    losses = []
    if complete := sorted(options.output.glob("step-*/.metadata")):  # that file is written last
        dcp.load(loaded := state(), checkpoint_id=complete[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        losses = loaded["losses"]

    while len(losses) < options.steps:
        for batch in loader:
            image, label = (surgery.from_local(x.to(device), {"width": -1}, mesh=mesh) for x in batch)
            loss = nn.functional.cross_entropy(model(image), label)  # the logits stay in shards too
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            of_all_ranks = mesh.gather(loss)
            losses.append(mesh.broadcast(of_all_ranks.mean().item() if mesh.is_main else None))
            if mesh.is_main:
                print(f"step {len(losses)}: loss {losses[-1]:.5f}", flush=True)
            if len(losses) % options.save_every == 0 or len(losses) == options.steps:
                dcp.save(state(), checkpoint_id=options.output / f"step-{len(losses):08}")
            if len(losses) == options.steps:
                break
    return losses


if __name__ == "__main__":
    main()
