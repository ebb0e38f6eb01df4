"""Python loops over time, as people write them. Each takes x of (batch, steps, 6), and a module with some layers."""

from collections import deque

import torch
from torch import nn
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop

HIDDEN = 8
ROLLED, KEPT = {}, {}


class Layers(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.body = forward
        self.lstm_cell, self.gru_cell, self.upper = nn.LSTMCell(6, 8), nn.GRUCell(6, 8), nn.GRUCell(8, 8)
        self.lstm, self.deep = nn.LSTM(6, 8, batch_first=True), nn.GRU(6, 8, 2)
        self.x, self.h, self.head, self.back = nn.Linear(6, 32), nn.Linear(8, 32), nn.Linear(8, 3), nn.Linear(8, 6)
        self.both, self.second, self.norm = nn.Linear(14, 32), nn.Linear(16, 32), nn.LayerNorm(32)
        self.start = nn.Parameter(torch.randn(1, 8))

    def forward(self, x):
        return self.body(self, x)


def rolled(*layers):
    """What the graph's loops and recurrent layers must then be, in order."""
    return lambda function: ROLLED.setdefault(function.__name__, (function, list(layers)))[0]


def kept(function):
    return KEPT.setdefault(function.__name__, function)


def zeros(x):
    return x.new_zeros(x.shape[0], HIDDEN)


def lstm(sums, c):
    i, f, g, o = sums.chunk(4, -1)
    c = torch.sigmoid(f + 1) * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def rnn(m, row, h):
    return torch.tanh(m.x(row) + m.h(h))[:, :8]


@rolled("recurrent")
def by_range(m, x):
    h = c = zeros(x)
    outputs = []
    for t in range(x.size(1)):
        h, c = lstm(m.x(x[:, t]) + m.h(h), c)
        outputs.append(m.head(h))
    return torch.stack(outputs, dim=1), c


@rolled("recurrent")
def product_first(m, x):
    h = c = zeros(x)
    for row in m.x(x).transpose(0, 1):
        h, c = lstm(row + m.h(h), c)
    return h


@rolled("recurrent", "recurrent")
def two_cells_on_joined_inputs(m, x):
    states, outputs = [(zeros(x), zeros(x))] * 2, []
    for row in x.unbind(1):
        for at, layer in enumerate([m.both, m.second]):
            states[at] = lstm(layer(torch.cat([row, states[at][0]], 1)), states[at][1])
            row = states[at][0]
        outputs += [row.unsqueeze(1)]
    return torch.cat(outputs, 1).view(x.shape[0], x.shape[1], -1)


@rolled("recurrent")
def gru_by_hand(m, x):
    h = zeros(x)
    for t in range(len(x[0])):
        (r, z, n, _), (hr, hz, hn, _) = m.x(x[:, t, :]).split(8, 1), m.h(h).split(8, 1)
        z = torch.sigmoid(z + hz)
        h = (1 - z) * h + z * torch.tanh(n + torch.sigmoid(r + hr) * hn)
    return h


@rolled("recurrent")
def masked_by_where(m, x):
    h, c, outputs, mask = zeros(x) + m.start, zeros(x), [], x[..., 0] > -0.5
    for row, live in zip(x.unbind(1), mask.unbind(1), strict=True):
        new_h, new_c = lstm(m.x(row) + m.h(h), c)
        live = live[:, None]
        h, c = torch.where(live, new_h, h), torch.where(live, new_c, c)
        outputs.append(h)
    return torch.stack(outputs)


@rolled("recurrent")
def masked_cell(m, x):
    h, outputs, lengths = zeros(x), [], (x[:, 0, 0] * 3 + 3).long()
    for t in range(x.shape[1]):
        live, new = (t < lengths).float().unsqueeze(1), m.gru_cell(x[:, t], h)
        h = live * new + (1 - live) * h
        outputs.append(live * new)
    return torch.stack(outputs, 1), h


@rolled("recurrent", "recurrent")
def backwards_and_forwards(m, x):
    found = []
    for order in (range(x.size(1)), reversed(range(x.size(1)))):
        h, outputs = zeros(x), []
        for t in order:
            outputs.append(h := m.gru_cell(x[:, t], h))
        found.append(outputs)
    return torch.cat([torch.stack(found[0], 1), torch.stack(found[1][::-1], 1)], -1)


@rolled("recurrent")
def counting_down(m, x):
    h, outputs = zeros(x), []
    for t in range(x.size(1) - 1, -1, -1):
        h = m.gru_cell(x[:, t], h)
        outputs.insert(0, h)
    return torch.stack(outputs)


@rolled("recurrent", "recurrent")
def starting_from_none(m, x):
    state, outputs = None, []
    for row in x.split(1, dim=1):
        y, state = m.lstm(row, state)
        outputs.append(y)
    return torch.cat(outputs, dim=1), state[1]


@rolled("recurrent")
def one_step_of_a_deep_layer(m, x):
    x, h, outputs = x.transpose(0, 1), x.new_zeros(2, x.size(0), 8), []
    for t in range(x.size(0)):
        y, h = m.deep(x[t : t + 1], h)
        outputs.append(y.squeeze(0))
    return torch.stack(outputs), h


@rolled("recurrent", "recurrent", "scan")
def into_a_buffer(m, x):
    low, high, y = zeros(x), zeros(x), x.new_zeros(x.size(0), x.size(1), 3)
    for t, row in enumerate(x.chunk(x.size(1), dim=1)):
        high = m.upper(low := m.gru_cell(row[:, 0], low), high)
        y[:, t] = m.head(high)
    return y


@rolled("scan")
def layer_norm(m, x):
    h = c = zeros(x)
    for row in torch.unbind(x, dim=1):
        h, c = lstm(m.norm(m.x(row)) + m.norm(m.h(h)), c)
    return m.head(h)


@rolled("scan")
def with_a_fixed_gate(m, x):
    h = c = zeros(x)
    i, outputs = m.x(x[:, 0])[:, :8].sigmoid(), []
    for row in x.unbind(1):
        f, o, g, _ = (torch.addmm(m.h.bias, h, m.h.weight.T) + row @ m.x.weight.T).chunk(4, 1)
        c = f.sigmoid() * c + i * g.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    return torch.stack(outputs, 1)


@rolled("scan")
def cleared_at_a_start(m, x):
    h, outputs = zeros(x), []
    for row in x.transpose(0, 1):
        outputs.append(h := m.gru_cell(row, h * (row[:, :1] < 1)))
    return torch.stack(outputs)


@rolled("scan")
def fed_back(m, x):
    row, h, outputs = x[:, 0], zeros(x), [x[:, 0]]
    for _ in range(x.size(1)):
        outputs.append(row := m.back(h := m.gru_cell(row, h)))
    return torch.stack(outputs, 1) / len(outputs)


@rolled("scan")
def attention(m, x):
    keys, h = m.x(x)[..., :8], zeros(x)
    for t in range(x.size(1)):
        weights = (keys * h[:, None]).sum(-1).softmax(1)
        h = m.gru_cell(torch.bmm(weights[:, None], x)[:, 0] + x[:, t], h)
    return h


@rolled("scan", "scan")
def total_in_place_and_index(m, x):
    h, total = zeros(x), zeros(x)
    for t in range(x.size(1)):
        h = rnn(m, x[:, t], h) * 0.9
        total += h / (t + 1)
    return total


@rolled("scan")
def first_step_apart(m, x):
    for t in range(x.size(1)):
        h = m.x(x[:, t])[:, :8] if t == 0 else rnn(m, x[:, t], h) / 2  # noqa: F821
    return h


@rolled("scan")
def start_of_one_row(m, x):
    h, earlier = m.start, []
    for t in range(x.size(1)):
        h = rnn(m, x[:, t], h) / 2
        earlier.append(h)
    return torch.stack(earlier)


@rolled("scan")
def differences(m, x):
    before, outputs = torch.zeros_like(x[:, 0]), []
    for t in range(x.size(1)):
        outputs.append(m.x(x[:, t] - before))
        before = x[:, t]
    return torch.stack(outputs)


@rolled()
def comprehension(m, x):
    return torch.stack([m.x(x[:, t]).relu() for t in range(x.size(1))], 1)


@rolled("recurrent")
def torchs_scan(m, x):
    def step(state, row):
        h, c = lstm(m.x(row) + m.h(state[0]), state[1])
        return (h, c), h.clone()

    return scan(step, (zeros(x), zeros(x)), x, dim=1, reverse=True)[1]


@rolled("while")
def torchs_while_loop(m, x):
    def step(count, h):
        return count + 1, h + m.head(torch.cat([h, h, h[:, :2]], 1)).sigmoid()

    return while_loop(lambda _, h: h.max() < 5, step, (torch.tensor(0), m.head(zeros(x)) + x.mean(1)[:, :3]))


@kept
def every_other_step(m, x):
    h = zeros(x)
    for t in range(x.size(1)):
        h = rnn(m, x[:, t], h) if t % 2 else h + 1
    return h


@kept
def a_late_step(m, x):
    h = zeros(x)
    for t, row in enumerate(x.unbind(1)):
        h = rnn(m, row, h) * (t != 500)
        if t == 500:
            h = zeros(x)
    return h


@kept
def its_own_counter(m, x):
    h, count = zeros(x), 0
    for row in x.unbind(1):
        h, count = rnn(m, row, h) * (count < 500), count + 1
    return h


@kept
def the_last_few(m, x):
    h, outputs = zeros(x), []
    for row in x.unbind(1):
        outputs.append(h := rnn(m, row, h))
    return torch.stack(outputs[-500:]).sum(0)


@kept
def a_window(m, x):
    h, outputs = zeros(x), deque(maxlen=500)
    for row in x.unbind(1):
        outputs.append(h := rnn(m, row, h))
    return torch.stack(list(outputs)).sum(0)


@kept
def pythons_sum(m, x):
    h, outputs = zeros(x), []
    for row in x.unbind(1):
        outputs.append(h := rnn(m, row, h))
    return sum(outputs) + outputs[1]


@kept
def growing(m, x):
    h, y = zeros(x), x.new_zeros(x.size(0), 0, 8)
    for t in range(x.size(1)):
        h = rnn(m, x[:, : t + 1].mean(1), h)
        y = torch.cat([y, h[:, None]], 1)
    return y
