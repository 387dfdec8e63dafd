import torch
import torch.nn.functional as F


def unpad_input(hidden_states, attention_mask):
    lengths, indices = attention_mask.sum(1), attention_mask.flatten().nonzero()[:, 0]
    rows = hidden_states.flatten(0, 1)
    kept = rows.flatten(1).gather(0, indices[:, None].expand(-1, rows[0].numel())).view(-1, *rows.shape[1:])
    return kept, indices, F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max()), lengths


def pad_input(hidden_states, indices, batch, seqlen):
    rows = torch.zeros(batch * seqlen, *hidden_states.shape[1:])
    rows[indices] = hidden_states
    return rows.unflatten(0, (batch, seqlen))
