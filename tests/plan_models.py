"""Small models with the habits of large ones: frame caches, tiles, and stacks of like blocks."""

import torch
import torch.nn.functional as F
from torch import nn


class CausalBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, 3)

    def forward(self, x, cache, slot):
        x = F.silu(x)
        frames = x if cache[slot] is None else torch.cat([cache[slot], x], 2)
        cache[slot] = torch.cat([frames[:, :, -2:-1].clone(), x], 2)
        return self.conv(F.pad(frames, (1, 1, 1, 1, 3 - frames.size(2), 0)))


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = CausalBlock(4, 16), CausalBlock(16, 3)

    def forward(self, x, cache):
        return self.last(F.interpolate(self.first(x, cache, 0), scale_factor=(1, 2, 2)), cache, 1)


class VideoDecoder(nn.Module):
    def __init__(self, tile=None):
        super().__init__()
        self.decoder, self.tile_width = Frames(), tile

    def decode(self, z):
        tiles = []
        for tile in z.split(self.tile_width or z.size(-1), -1):
            cache = [None, None]
            tiles.append(torch.cat([self.decoder(frame, cache) for frame in tile.split(1, 2)], 2))
        return torch.cat(tiles, -1)


class Block(nn.Module):
    def __init__(self, dim, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv = nn.Linear(dim, 3 * dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Transformer(nn.Sequential):
    def __init__(self, dim=48, heads=6, depth=4, causal=False):
        super().__init__(*(Block(dim, heads, causal) for _ in range(depth)))
