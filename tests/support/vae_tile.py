"""What the tests in the files named ``test_vae_tile.py`` share."""

from dataclasses import dataclass

import torch
from torch import nn

from surgery import report

PASS = ["vae_tile"]


@dataclass
class Output:
    sample: torch.Tensor
    label: str


class Decoder(nn.Module):
    """Mixes in the previous frame, which it is given or keeps by itself."""

    def __init__(self, extra=lambda x: x):
        super().__init__()
        self.conv, self.extra, self.previous = nn.Conv3d(2, 2, (1, 3, 3), padding=(0, 1, 1)), extra, None

    def forward(self, x, previous=None):
        previous = self.previous if previous is None else previous
        out = self.extra(self.conv(x if previous is None else x + previous)).tanh()
        self.previous = out * 0.5
        return out


class Tiler(nn.Module):
    """Decodes strips of ``step`` columns frame by frame, and adds them into one buffer."""

    step = 4

    def __init__(self, decoder=None, finish=lambda video: video):
        super().__init__()
        self.before, self.decoder, self.finish = nn.Conv3d(2, 2, 1), decoder or Decoder(), finish

    def reset(self):
        self.decoder.previous = None

    def decode(self, z):
        video = torch.zeros(z.shape)
        for start in range(0, z.size(-1), self.step):
            self.reset()
            strip = self.before(z[..., start : start + self.step + 1])
            video[..., start : start + self.step + 1] += torch.cat(
                list(map(self.decoder, strip.split(1, 2))), 2
            )
        return self.finish(video)


def latent(width=24, height=5):
    return torch.randn(1, 2, 3, height, width)


def last_call(model):
    return report(model).passes[-1].last_call


class Plain(nn.Module):
    """No tiling of its own. Its convolution has no reach, so blended tiles must be exact."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv3d(2, 2, 1), nn.Upsample(scale_factor=(1, 2, 2)))
        self.encoder = nn.Conv3d(2, 2, (1, 2, 2), stride=(1, 2, 2))

    def render(self, z, mask):
        return Output(self.net(z) * mask, "a")

    def encode(self, x):
        return self.encoder(x)
