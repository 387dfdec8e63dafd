"""What the tests in the files named ``test_fuse_attention.py`` share."""

import math

import torch
from torch import nn


class Attention(nn.Module):
    """Projects to (batch, heads, tokens, features), and leaves the rest to a subclass."""

    def __init__(self):
        super().__init__()
        self.heads, self.qkv, self.out = 2, nn.Linear(8, 24), nn.Linear(8, 8)
        self.drop, self.softmax = nn.Dropout(0.25), nn.Softmax(-1)
        self.temperature = nn.Parameter(torch.rand(2, 1, 1) + 0.5)
        self.register_buffer("causal", torch.ones(16, 16).tril())

    def forward(self, x, mask=None):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v, mask).transpose(1, 2).reshape(batch, tokens, width))


class Operators(Attention):
    def attend(self, q, k, v, mask):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        if mask is not None:
            scores = scores.masked_fill(mask == 0, -1e9)
        return self.drop(scores.softmax(dim=-1)) @ v


class InPlace(Attention):
    def attend(self, q, k, v, mask):
        scores = q.matmul(k.mT)
        scores *= self.temperature
        tokens = scores.size(-1)
        scores.masked_fill_(self.causal[:tokens, :tokens] == 0, float("-inf"))
        return self.softmax(scores).matmul(v)


class Einsum(Attention):
    def attend(self, q, k, v, mask):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        scores = torch.einsum("b i h d, b j h d -> b h i j", q, k) * 0.3
        if mask is not None:
            scores = torch.where(mask, scores, -torch.finfo(torch.float32).max)
        return torch.einsum("bjhd,bhij->bihd", v, torch.softmax(scores.float(), -1)).transpose(1, 2)


class Batched(Attention):
    def attend(self, q, k, v, mask):
        flat = [t.flatten(0, 1) for t in (q, k, v)]
        scores = torch.baddbmm(flat[0].new_empty(1), flat[0], flat[1].transpose(1, 2), beta=0, alpha=0.5)
        return torch.einsum("...ij,...jd->...id", scores.softmax(-1), flat[2]).view(q.shape)


def padding_mask():
    """The second sample's last query sees no key at all."""
    mask = (torch.arange(7) < torch.tensor([7, 4])[:, None])[:, None, None].repeat(1, 1, 7, 1)
    mask[1, :, -1] = False
    return mask
