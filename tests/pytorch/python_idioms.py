"""Ways in which people write `forward`. Each takes the module, y of shape (batch, steps, 6), and the ids.

Each gives a y of six features again, so that they can follow each other.
"""

import collections
import contextlib
import functools
import math
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Idiomatic(nn.Module):
    def __init__(self, *idioms):
        super().__init__()
        self.idioms, self.mode, self.scale = idioms, "sum", 0.5
        self.first, self.lstm = nn.GRU(3, 6, batch_first=True), nn.LSTM(6, 6, batch_first=True)
        self.cell, self.linear = nn.GRUCell(6, 6), nn.Linear(6, 6)
        self.blocks = nn.ModuleDict({"a": nn.Linear(6, 6), "b": nn.Tanh()})
        self.hidden = self.last = self.table = None
        self.calls, self.peak, self.log, self.memo, self.warm = 0, 0.0, [], {}, False
        self.recent, self.array = collections.deque(maxlen=2), np.zeros(6, np.float32)
        self.register_buffer("total", torch.zeros(6))
        self.register_buffer("gain", torch.ones(6))
        self.register_buffer("positions", torch.randn(10, 6))

    def forward(self, x, ids):
        y = self.first(x)[0]
        for idiom in self.idioms:
            y = idiom(self, y + x.mean(), ids)
        return y


def lengths_of(y, ids):
    return (ids != 0).sum(1).clamp(1, y.shape[1])[:1].expand(len(y))


def packed(m, y, ids, lengths=lengths_of):
    found, _ = m.lstm(pack_padded_sequence(y, lengths(y, ids), batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(found, batch_first=True)[0]


def checked(m, y, ids):
    assert y.dim() == 3
    assert y.isfinite().all(), "NaN"
    if y.shape[-1] != 6:
        raise ValueError("six features")
    return y


def in_place(m, y, ids):
    z = y.clone()
    view = z[:, -1]
    view += 1
    z[..., 0] *= 2
    return z


def fixed_loop(m, y, ids):
    h, steps = None, []
    for _ in range(3):
        h = m.cell(y[:, -1], h)
        steps.append(h)
    return torch.stack(steps, 1)


def logged(m, y, ids):
    m.log.append(y.mean())
    m.last = y.detach()
    print("called")
    return y


def cached(m, y, ids):
    if m.table is None:
        m.table = torch.arange(6.0).sin()
    return y + m.table


def caught(m, y, ids):
    try:
        return m.missing(y)
    except AttributeError:
        return -y


def without_gradients(m, y, ids):
    with torch.no_grad(), contextlib.nullcontext():
        return m.linear(y).detach().cpu().float()


def returns_early(m, y, ids):
    if (ids == 0).any():
        return y * 2
    elif y.mean() > 1:
        return y[:, :1]
    return m.lstm(y)[0]


@functools.lru_cache
def ramp(steps):
    return torch.arange(steps)[:, None] / 9


def kept_for_a_plot(m, y, ids):
    m.last = y.detach().cpu().numpy()
    return f"{y.mean():.3f} {y.max().item():.1f} {len(y):d}" and y


def clipped(m, y, ids):
    m.linear.weight.data.clamp_(-0.1, 0.1)
    return m.linear(y)


def guarded(m, y, ids):
    for _ in range(6):
        y = y.nan_to_num() if y.isnan().any() else y.tanh()
    return y


# A Model of these is right for every input.
OPEN = {
    "unpacked shape": lambda m, y, ids: y.reshape(y.shape[0] * y.shape[1], -1).view(*y.size()),
    "len": lambda m, y, ids: y * len(y) + len(ids[0]),
    "a size in arithmetic": lambda m, y, ids: y / math.sqrt(y.size(-1)) / y.size(1),
    "half of the length": lambda m, y, ids: y[:, y.shape[1] // 2 :],
    "the last steps": lambda m, y, ids: y[:, -4:],
    "min of sizes": lambda m, y, ids: y[:, : min(y.shape[1], 5)],
    "padding to a multiple": lambda m, y, ids: functional.pad(y, (0, 0, 0, -y.shape[1] % 4)),
    "positions": lambda m, y, ids: y + torch.arange(y.size(1), device=y.device).unsqueeze(1),
    "a first state of zeros": lambda m, y, ids: m.lstm(y, (torch.zeros(1, y.size(0), 6), y.new_zeros(1, len(y), 6)))[0],
    "a causal mask": lambda m, y, ids: (y @ y.mT).masked_fill(y.new_ones(y.size(1), y.size(1)).triu(1) > 0, 0) @ y,
    "packing": packed,
    "options on self": lambda m, y, ids: y * m.scale if m.mode == "sum" and not m.training else y,
    "a loop over modules": lambda m, y, ids: functools.reduce(lambda z, block: block(z), m.blocks.values(), y),
    "a loop of fixed length": fixed_loop,
    "a sum over a generator": lambda m, y, ids: sum(y * k for k in (1, 2)),
    "flatten_parameters": lambda m, y, ids: m.lstm.flatten_parameters() or m.lstm(y)[0],
    "weights in a formula": lambda m, y, ids: y @ m.linear.weight.t().softmax(0) + m.lstm.bias_hh_l0[:6],
    "a constant from NumPy": lambda m, y, ids: y * torch.from_numpy(np.hanning(6)).float(),
    "assertions": checked,
    "writing in place": in_place,
    "a log": logged,
    "a cache": cached,
    "an exception that is caught": caught,
    "no_grad": without_gradients,
    "data": lambda m, y, ids: y + y.data.new(y.size(0), 1, 6).zero_(),
    "a branch on a mean": lambda m, y, ids: y - y.mean() if y.mean() > 1 else y,
    "a branch on padding": lambda m, y, ids: y if ids.all() else y.flip(1),
    "a branch on an item": lambda m, y, ids: y / 3 if y.abs().max().item() > 2 else y,
    "a value in a tensor": lambda m, y, ids: y * 2 if 0 in ids else y,
    "torch.equal": lambda m, y, ids: y if torch.equal(ids, ids.flip(1)) else -y,
    "torch.cond": lambda m, y, ids: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)),
    "early returns": returns_early,
    "an item as a factor": lambda m, y, ids: y / (y.abs().max().item() + 1),
    "max of items": lambda m, y, ids: y / max(y.abs().max().item(), 1.0),
    "pooling over all steps": lambda m, y, ids: functional.max_pool1d(y.mT, y.size(1)).mT,
    "int of a value": lambda m, y, ids: y * int(ids.max()),
    "float of a value": lambda m, y, ids: y - float(y.mean()),
    "float of a size": lambda m, y, ids: y / float(y.size(1)),
    "int as a length": lambda m, y, ids: y[:, : int(lengths_of(y, ids).max())],
    "the root of a size": lambda m, y, ids: y / math.sqrt(y.size(1)),
    "the type of a size": lambda m, y, ids: y[:, -2:] if isinstance(y.size(1), int) else y,
    "values for a log": kept_for_a_plot,
    "a weight through NumPy": lambda m, y, ids: y * float(np.abs(m.linear.bias.detach().numpy()).max()),
    "clipped weights": clipped,
    "many guards": guarded,
    "no teacher forcing": lambda m, y, ids: -y if torch.rand(1).item() < 0.0 else y,
    "a distribution": lambda m, y, ids: torch.distributions.Normal(y, y.exp()).log_prob(y / 2),
    "trimming to the longest": lambda m, y, ids: y[:, : lengths_of(y, ids).max()],
}


def stepwise(rows):
    def run(m, y, ids):
        h, found = None, []
        for row in rows(y):
            found.append(h := m.cell(row, h))
        return torch.stack(found, 1)

    return run


def halved(m, y, ids):
    while y.shape[1] > 4:
        y = y[:, ::2]
    return y


def by_length(m, y, ids):
    return y + m.memo.setdefault(int(y.shape[1]), torch.linspace(0, 1, y.shape[1])[:, None])


def grown(m, y, ids):
    if m.table is None or len(m.table) < y.shape[1]:
        m.table = torch.arange(y.shape[1])[:, None].cos()
    return y + m.table[: y.shape[1]]


# These hold for some sizes, among them the sample's. For others a call raises.
BOUNDED = {
    "a branch on the length": lambda m, y, ids: y[:, ::2] if y.shape[1] > 8 else y,
    "a branch on the batch": lambda m, y, ids: y * 2 if len(y) == 1 else y,
    "a branch on parity": lambda m, y, ids: functional.pad(y, (0, 0, 1, 0)) if y.size(1) % 2 else y,
    "a branch on numel": lambda m, y, ids: -y if y.numel() > 200 else y,
    "a loop over a range": stepwise(lambda y: (y[:, step] for step in range(y.shape[1]))),
    "a loop over unbind": stepwise(lambda y: y.unbind(1)),
    "a loop over a tensor": stepwise(lambda y: y.transpose(0, 1)),
    "a loop over rows": lambda m, y, ids: torch.stack([row - row.mean() for row in y]),
    "a loop over chunks": lambda m, y, ids: torch.cat([m.lstm(y[at : at + 4])[0] for at in range(0, len(y), 4)]),
    "a loop over split": lambda m, y, ids: torch.cat([m.lstm(part)[0] for part in y.split(4, 1)], 1),
    "a loop over chunk": lambda m, y, ids: torch.cat([part.softmax(1) for part in y.chunk(3, 1)], 1),
    "a while loop on a size": halved,
    "int of a size": lambda m, y, ids: y[:, int(y.shape[1] * 0.3) :],
    "a size through math": lambda m, y, ids: y * math.log(y.shape[1] + 1),
    "a size through NumPy": lambda m, y, ids: y / np.sqrt(y.shape[1]),
    "a list as long as a size": lambda m, y, ids: y * torch.tensor([2.0] * len(y))[:, None, None],
    "a size rounded up": lambda m, y, ids: y[:, : math.ceil(y.shape[1] * 0.7)],
    "squeeze": lambda m, y, ids: y.mean(1).squeeze().softmax(0).reshape(-1, 1, 6),
    "a table of positions": lambda m, y, ids: y + m.positions[: y.size(1)],
    "a shape that squeeze decides": lambda m, y, ids: y * torch.ones_like(y[:, 0].squeeze()).sum(0).mean(),
    "a squeezed state": lambda m, y, ids: m.linear(m.lstm(y)[1][0].squeeze()).reshape(-1, 1, 6),
    "lru_cache": lambda m, y, ids: y + ramp(y.size(1)),
    "a cache by length": by_length,
    "a cache that grows": grown,
}


def hidden_on_self(m, y, ids):
    y, hidden = m.lstm(y, m.hidden)
    m.hidden = tuple(each.detach() for each in hidden)
    return y


def running_total(m, y, ids):
    m.total.mul_(0.9).add_(y.mean((0, 1)))
    return y + m.total


def counted(m, y, ids):
    m.calls += 1
    return y * m.calls


def running_peak(m, y, ids):
    m.peak = m.peak * 0.5 + y.abs().max().item()
    return y / m.peak


def overlap(m, y, ids):
    earlier, m.last = m.last, y[:, -1:]
    return y if earlier is None else y + earlier


def in_a_dict(m, y, ids):
    m.memo["sum"] = m.memo.get("sum", 0) + y.mean(1, keepdim=True)
    return y + m.memo["sum"]


def late_change(m, y, ids):
    m.calls += 1
    return -y if m.calls > 4 else y


def decaying(m, y, ids):
    m.gain *= 0.5
    return y * m.gain


def first_call_differs(m, y, ids):
    was_warm, m.warm = m.warm, True
    return y if was_warm else y * 0


def started_from_the_input(m, y, ids):
    m.last = y.mean() if m.last is None else 0.9 * m.last + 0.1 * y.mean()
    return y - m.last


def sliding_window(m, y, ids):
    m.last = torch.cat([y.new_zeros(len(y), 3, 6) if m.last is None else m.last, y], 1)[:, -3:]
    return m.last


def onset(m, y, ids):
    earlier, m.last = m.last, y.mean((1, 2), keepdim=True)
    return y * (1 + (m.last - (m.last if earlier is None else earlier) > 1))


# A stream of these is right.
STATEFUL = {
    "a hidden state on self": hidden_on_self,
    "a buffer": running_total,
    "a counter": counted,
    "a float": running_peak,
    "the last frame": overlap,
    "a state in a dict": in_a_dict,
    "a change after some calls": late_change,
    "a buffer that starts at one": decaying,
    "a first call that differs": first_call_differs,
    "a state that starts from the input": started_from_the_input,
    "a sliding window": sliding_window,
    "a first call that seldom differs": onset,
}


def until_small(m, y, ids):
    while y.abs().max() > 0.5:
        y = y / 2
    return y


def history(m, y, ids):
    m.log.append(y.mean())
    return y + sum(m.log)


def window(m, y, ids):
    m.recent.append(y.mean())
    return y + sum(m.recent)


def in_an_array(m, y, ids):
    m.array += 1
    return y + torch.from_numpy(m.array.copy())


def rarely_changed(m, y, ids):
    if y.mean() > 3:
        m.scale = 0.25
    return y * m.scale


def gated(m, y, ids):
    m.gain[0] = (y.mean() < 3).float()
    return y * m.gain


def longest(m, y, ids):
    m.peak = max(m.peak, 8 * (y.size(1) > 7) + y.size(1) // 8)
    return y * (1 + m.peak)


def counted_in_an_array(m, y, ids):
    m.array += 1
    return -y if m.array[0] > 5 else y


def with_fallback(m, y, ids):
    try:
        return y.unfold(1, 9, 1).mean(-1)
    except RuntimeError:
        return y


def maybe_a_view(m, y, ids):
    return y.transpose(0, 1).contiguous().relu_().transpose(0, 1) + y


# Whether these are taken is not promised, only that none is wrong.
HARD = {
    "a size in a string": lambda m, y, ids: y * len(f"{y.shape[1]:d}"),
    "int as a type": lambda m, y, ids: y * int(ids.to(int).max()),
    "tolist": lambda m, y, ids: packed(m, y, ids, lambda y, ids: lengths_of(y, ids).tolist()),
    "through NumPy": lambda m, y, ids: torch.from_numpy(np.tanh(y.detach().numpy())),
    "an item through math": lambda m, y, ids: y * math.exp(y.mean().item()),
    "a tensor of items": lambda m, y, ids: y + torch.tensor([y.mean().item()]),
    "an item as a key": lambda m, y, ids: y * {0: 1.0}.get(int(ids[0, 0]), 2.0),
    "an item as a place in a list": lambda m, y, ids: [y, -y][ids[0, 0] % 2],
    "a loop as long as a value": lambda m, y, ids: sum((y for _ in range(ids[0, 0])), y),
    "a while loop on a value": until_small,
    "a mask as an index": lambda m, y, ids: y + y[y > 0].sum(),
    "nonzero": lambda m, y, ids: y * len(ids.nonzero()),
    "unique": lambda m, y, ids: y * ids.unique().numel(),
    "noise": lambda m, y, ids: y + torch.randn_like(y),
    "dropout in eval mode": lambda m, y, ids: functional.dropout(y, 0.5),
    "a rare draw": lambda m, y, ids: -y if random.random() < 0.1 else y,
    "a history": history,
    "a window": window,
    "a state in an array": in_an_array,
    "a rare write through an index": gated,
    "the longest so far": longest,
    "a count in an array": counted_in_an_array,
    "a fallback after an error": with_fallback,
    "a copy that may be a view": maybe_a_view,
    "a rare change": rarely_changed,
}
IDIOMS = OPEN | BOUNDED | STATEFUL | HARD
