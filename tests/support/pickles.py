"""Rewritten models to pickle. Stored pickles refer to the classes in this file by name.

``data/pickles-ff781c4.zip`` was written with that release installed, in ``tests/``:

    python -c "from support.pickles import write; write('data/pickles-ff781c4.zip')"
"""

import io
import zipfile
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import surgery
from surgery import apply_passes

#: A pickle holds the members that the list had in its release.
VAE_FAST = "patch_conv3d", "fold_upsample", "fold_padding", "chunk"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 4)

    def forward(self, x):
        return (self.query(x) @ x.transpose(-1, -2) * 0.5).softmax(-1) @ x


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(nn.Conv3d(1, 2, 3, padding=1), nn.SiLU(), nn.Conv3d(2, 1, 1))
        self.use_tiling, self.tile_rows, self.gain = False, 2, 1.0

    def decode(self, x):
        out, rows = torch.zeros_like(x), self.tile_rows if self.use_tiling else x.size(-2)
        for row in range(0, x.size(-2), rows):
            out[..., row : row + rows, :] = self.decoder(x[..., row : row + rows, :])
        return out * self.gain

    def forward(self, x):
        return self.decode(x)


class Pipe:
    def __init__(self, last, vae):
        self.last, self.vae = last, vae

    def __repr__(self):
        return f"Pipe({self.last}, {self.vae})"

    def __call__(self, x):
        return self.vae(x) + self.last(x.repeat(1, 2, 1, 1, 1))


class Shifted(nn.SiLU):
    def forward(self, x):
        return super().forward(x) + self.shift


class Counting:
    calls = 0

    def __call__(self, method, x):
        self.calls += 1
        return method(x) + 1


@dataclass(frozen=True)
class Own(surgery.Pass):
    """One edit of each kind. The new layer has random weights."""

    def plan(self, plan):
        plan.replace("decoder.2", nn.Conv3d(2, 1, 1))
        plan.retype("decoder.1", Shifted, shift=0.5)
        plan.wrap("forward", Counting())
        plan.configure("", partial(setattr, plan.model, "gain", 2.0))


def softmax_to_tanh(graph, _):
    for node in (found := [node for node in graph.nodes if surgery.fx.operation(node) == "softmax"]):
        node.target, node.args = "tanh", node.args[:1]
    return bool(found)


@dataclass(frozen=True)
class OwnGraph(surgery.Pass):
    def plan(self, plan):
        surgery.fx.rewrite_forward(plan, "0", softmax_to_tanh)


def video(channels=1):
    return torch.randn(1, channels, 2, 4, 5)


def vae(*passes):
    return apply_passes(Autoencoder(), passes), video()


def transformer(*passes):
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
    return apply_passes(nn.TransformerEncoder(layer, 2), passes, strict=True), torch.randn(2, 3, 4)


def attention(inner, outer):
    model = nn.Sequential(Attention(), Attention())
    apply_passes(model[1], inner)
    return apply_passes(model, outer), torch.randn(2, 3, 4)


def pipe():
    model = Autoencoder()
    return apply_passes(Pipe(last=model.decoder[2], vae=model), {"vae": list(VAE_FAST)}), video()


def images():
    return nn.Sequential(nn.Conv2d(2, 2, 3), nn.ConvTranspose2d(2, 2, 2))


#: Each gives a model on one rank, and an input.
CASES = {
    "vae_fast": partial(vae, *VAE_FAST, "vae_tile", ("place_output", {"on": "all"})),
    "own_tiles": partial(vae, ("patch_conv3d", {"exclude": "decoder.2"}), ("vae_tile", {"tile_size": 8})),
    "sequence": partial(transformer, "data_parallel", "cfg_parallel", "ring", "ulysses"),
    "weights": partial(transformer, "tensor_parallel", "shard_weights"),
    "pipeline": partial(transformer, ("pipeline_parallel", {"microbatches": 2})),
    "nested": partial(attention, ["fuse_attention"], ["ulysses"]),
    "own_graph": partial(attention, ["fuse_attention"], [OwnGraph(), "ulysses"]),
    "own_first": partial(vae, Own(), *VAE_FAST),
    "own_between": partial(vae, "patch_conv3d", Own(), "vae_tile"),
    "pipe": pipe,
    "child": lambda: (vae(*VAE_FAST)[0].decoder, video()),
    "parent": lambda: (nn.Sequential(vae(*VAE_FAST)[0], nn.Tanh()), video()),
    "bare": lambda: (apply_passes(nn.Conv3d(1, 1, 2), ["patch_conv3d"]), video()),
    "images": lambda: (apply_passes(images(), ["patch_conv3d"]), video(2)[:, :, 0]),
    "standalone": lambda: (surgery.PatchConv3d(1, 1, 2, dim="height"), video()),
    "reshard": lambda: (surgery.ReshardLayer(1, 2), video()),
}


@torch.no_grad()
def write(path):
    """For each case: the model after a call, the input, the output, and the output after ``undo``."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, make in CASES.items():
            torch.manual_seed(0)
            model, x = make()
            torch.manual_seed(0)
            torch.save((model, x, model(x), surgery.undo(make()[0])(x)), file := io.BytesIO())
            archive.writestr(name, file.getvalue())
