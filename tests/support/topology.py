"""What the tests in the files named ``test_topology.py`` share."""

import torch
import torch.nn.functional as F
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.noise = nn.Linear(8, 24), nn.Linear(8, 8), 0.0

    def forward(self, x, prompt):
        q, k, v = self.qkv(x + prompt).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        x = self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return {"sample": x + self.noise * torch.randn(x.shape) if self.noise else x}


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Conv3d(2, 3, 3, padding=1)

    def decode(self, z, generator=None):
        return self.decoder(z + torch.randn(z.shape, generator=generator))


class Pipeline:
    def __init__(self):
        self.transformer, self.vae = Denoiser().eval(), Vae().eval()

    @torch.no_grad()
    def __call__(self, generator=None):
        x, prompts = torch.randn(1, 9, 8), torch.randn(2, 1, 1, 8).unbind()
        for _ in range(3):
            guided, plain = (self.transformer(x, prompt)["sample"] for prompt in prompts)
            x = plain + 3 * (guided - plain)
        video = self.vae.decode(x.view(1, 2, 2, 2, 9), generator)
        return video + torch.randn(1) + torch.randn(1, generator=generator)
