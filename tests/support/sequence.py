"""What the tests in the files named ``test_sequence.py`` share."""

import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, heads=4, key_heads=None, features=8, value_features=None, kernel=None, **options):
        super().__init__()
        self.heads, self.key_heads, self.options = heads, key_heads or heads, options
        self.kernel, value_features = kernel, value_features or features
        self.q, self.k = nn.Linear(8, heads * features), nn.Linear(8, self.key_heads * features)
        self.v, self.out = nn.Linear(8, self.key_heads * value_features), nn.Linear(heads * value_features, 8)

    def forward(self, x, context=None, mask=None):
        context = x if context is None else context
        q = self.q(x).unflatten(-1, (self.heads, -1)).transpose(-2, -3)
        k, v = (f(context).unflatten(-1, (self.key_heads, -1)).transpose(-2, -3) for f in (self.k, self.v))
        if self.kernel:
            out = self.kernel(q, k, v)
        else:
            grouped = self.heads != self.key_heads
            out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=grouped, **self.options)
        return self.out(out.transpose(-2, -3).flatten(-2))


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm, self.attention, self.mlp = nn.LayerNorm(8), attention, nn.Linear(8, 8)

    def forward(self, x, **kwargs):
        x = x + self.attention(self.norm(x), **kwargs)
        return x + self.mlp(x).tanh()
