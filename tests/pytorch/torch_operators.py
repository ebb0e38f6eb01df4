"""Calls of PyTorch's operators on y, of shape (batch, steps, 6), and on ids, of shape (batch, steps) and under 6."""

import math

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
W, V = torch.randn(5, 6), torch.randn(6)
HEADS = nn.MultiheadAttention(6, 2, batch_first=True).eval()


def layer(module, arrange=lambda y: y.transpose(1, 2)):
    for each in (*module.parameters(), *(b for b in module.buffers() if b.is_floating_point())):
        each.data.uniform_(0.2, 1)
    module.eval()
    return lambda y, ids: module(arrange(y))


def planar(y):
    return torch.stack([y, y * y], 1)


def written(write):
    def call(y, ids):
        z = y * 2
        write(z, y, ids)
        return z

    return call


def through_a_view(z, y, ids):
    first = z.transpose(0, 1)[0]
    z += 1
    first.mul_(3)


ACTIVATIONS = [
    *(nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SELU(), nn.CELU(0.5), nn.GELU(), nn.GELU("tanh")),
    *(nn.SiLU(), nn.Mish(), nn.Softplus(2, 1), nn.Softsign(), nn.LogSigmoid(), nn.Hardtanh(-0.1, 0.2), nn.Hardswish()),
    *(nn.Hardsigmoid(), nn.Tanhshrink(), nn.Softshrink(0.1), nn.Hardshrink(0.1), nn.Threshold(0.1, 2), nn.GLU()),
    *(nn.Softmin(1), nn.LogSoftmax(1), nn.RReLU(), nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout(), nn.Flatten()),
]

OPERATORS = {
    "activations": lambda y, ids: [each.eval()(y * 4) for each in ACTIVATIONS],
    "prelu": layer(nn.PReLU(6)),
    "arithmetic": lambda y, ids: [
        1 - y,
        2 / (y + 3),
        y**2,
        y**3,
        (y + 2) ** -0.5,
        2**y,
        -y,
        y.abs(),
        y.square(),
        y * ids[..., None],
    ],
    "with alpha": lambda y, ids: [torch.add(y, V, alpha=2), torch.sub(y, 1, alpha=3), y.addcmul(y, V), y.lerp(V, 0.3)],
    "functions": lambda y, ids: [
        f(y + 2)
        for f in (
            torch.exp,
            torch.log,
            torch.log2,
            torch.log10,
            torch.log1p,
            torch.expm1,
            torch.sqrt,
            torch.rsqrt,
            torch.sin,
            torch.cos,
            torch.erf,
            torch.reciprocal,
            torch.exp2,
        )
    ],
    "logit": lambda y, ids: [y.sigmoid().logit(), y.tan(), torch.logaddexp(y, V)],
    "rounding": lambda y, ids: [
        f((ids - 3) / 2) for f in (torch.floor, torch.ceil, torch.trunc, torch.round, torch.sign, torch.frac)
    ],
    "whole numbers": lambda y, ids: [
        (ids - 3) // 2,
        (ids - 3) % 4,
        torch.fmod(ids - 3, 2),
        ids / 2,
        torch.div(ids - 3, 2, rounding_mode="trunc"),
        ids**2,
        (ids - 0.5) % 2,
        (ids - 2.5) // 2,
    ],
    "clamps": lambda y, ids: [
        y.clamp(-0.1, 0.1),
        y.clamp(min=0),
        y.clip(max=V),
        y.clamp_min(0.1),
        ids.clamp(1, 3),
        torch.max(y, V),
        torch.minimum(y, -y),
    ],
    "comparisons": lambda y, ids: [
        ids == 1,
        ids != 1,
        ids < 2.5,
        ids <= 2,
        ids > 1,
        ids >= 4,
        (ids > 1) & (ids < 4),
        ~(ids > 1) | (ids == 5),
        (ids > 1) ^ (ids > 3),
        torch.logical_not(ids),
        torch.logical_and(ids, ids - 1),
    ],
    "casts": lambda y, ids: [
        ids.float(),
        ids.int(),
        ids.bool(),
        (ids * 1.5).long(),
        (ids > 1).type_as(y),
        ids.to(y),
        ids.type(torch.float32),
        (ids > 1) + (ids > 2),
    ],
    "gaps": lambda y, ids: [
        (z := y / ids[..., None] * ids[..., None]).isnan(),
        (1 / ids).isinf(),
        z.isfinite(),
        z.nan_to_num(3),
    ],
    "choices": lambda y, ids: [
        torch.where(ids[..., None] > 2, y, 0.5),
        torch.where(ids > 2, 1, ids),
        y.masked_fill(ids[..., None] == 0, -math.inf),
        y.triu(1),
        y.tril(),
    ],
    "sums": lambda y, ids: [
        y.sum(),
        y.sum((0, 2), keepdim=True),
        y.mean(1),
        y.mean(),
        (ids > 1).sum(1),
        ids.sum(0, dtype=torch.float32),
        y.logsumexp(1),
    ],
    "extremes": lambda y, ids: [
        y.max(),
        *y.max(1),
        *y.min(2, keepdim=True),
        y.amax((1, 2)),
        y.amin(0),
        y.argmax(),
        y.argmin(1),
        ids.max(),
        (ids > 4).any(),
        (ids > 0).all(1),
        *y.aminmax(dim=1),
    ],
    "ranking": lambda y, ids: [*y.topk(2), *y.sort(1, descending=True), y.argsort(), *y.topk(1, 1, largest=False)],
    "spread": lambda y, ids: [
        y.var(-1),
        y.std((1, 2), unbiased=False),
        y.std(),
        *torch.var_mean(y, 2, correction=0, keepdim=True),
    ],
    "norms": lambda y, ids: [
        y.norm(),
        y.norm(dim=-1),
        y.norm(1, 1),
        torch.linalg.norm(y, 3, 2),
        y.norm(math.inf, 0),
        F.normalize(y, dim=1),
        F.cosine_similarity(y, y.exp(), -1),
        F.pairwise_distance(y, y * 2),
    ],
    "products": lambda y, ids: [
        y @ W.T,
        y @ V,
        W @ y.mT,
        y.bmm(y.mT),
        torch.addmm(W[:, 0], y[0], W.T, alpha=2),
        F.linear(y, W, W[:, 1]),
        torch.baddbmm(y, y @ y.mT, y),
        y[0].mv(V),
        F.linear(y, y[0]),
    ],
    "einsum": lambda y, ids: [
        torch.einsum("btf,of->bto", y, W),
        torch.einsum("bxi,ij,byj->bxy", y, W.T @ W, y),
        torch.einsum("...f,...f", y, y),
        torch.einsum("btf->fb", y),
    ],
    "attention": lambda y, ids: [
        F.scaled_dot_product_attention(y, y, y, is_causal=True),
        F.scaled_dot_product_attention(y, y, y, ids[:, None] > 3, scale=2),
    ],
    "heads": lambda y, ids: HEADS(y, y, y, key_padding_mask=ids > 9),
    "encoder": layer(nn.TransformerEncoderLayer(6, 2, 8), lambda y: y),
    "reshapes": lambda y, ids: [
        y.contiguous().view(-1, 3),
        y.reshape(len(y), -1),
        y.flatten(1),
        y.unflatten(2, (2, 3)),
        y.flatten().view_as(y),
        y[..., None],
        y[:, -1:].squeeze(1),
        y.permute(2, 0, 1).contiguous().view(6, -1),
        y.movedim(0, -1),
        y[0].t(),
        y.swapaxes(0, 1),
    ],
    "slices": lambda y, ids: [
        y[:, -1],
        y[:, -3:],
        y[:, :4],
        y[:, 1:],
        y[:, :-1],
        y[:, ::2],
        y[..., 2:5],
        y.narrow(2, 1, 2),
        y[:, y.size(1) // 2],
        y.flip(1),
        y.roll(1, 1),
    ],
    "pieces": lambda y, ids: [
        *y.chunk(2, -1),
        *y.split(4, 2),
        *y.split([1, 5], -1),
        *y.unbind(2),
        *y.tensor_split(2, 2),
        torch.cat([y, ids[..., None]], -1),
        torch.stack([y, y], 1),
        torch.hstack([y, y]),
    ],
    "repeats": lambda y, ids: [
        y.repeat(2, 1, 1, 3),
        y.tile(2),
        y.repeat_interleave(2, 1),
        V.expand(y.shape[0], 2, -1),
        V.expand_as(y),
        *torch.broadcast_tensors(y, V),
    ],
    "pads": lambda y, ids: [
        F.pad(y, (1, 2, 3, 0), value=2),
        F.pad(y, (2, 1), "reflect"),
        F.pad(y, (0, 3), "replicate"),
        F.pad(y, (2, 1), "circular"),
        F.pad(y, (-1, 0, 0, -y.shape[1] % 4)),
    ],
    "windows": lambda y, ids: [y.unfold(2, 3, 2), F.pad(y, (0, 0, 2, 0)).unfold(1, 3, 1)],
    "picks": lambda y, ids: [
        y.gather(2, ids[..., None]),
        y.index_select(2, ids[0]),
        y[:, :, [0, -1]],
        y[torch.arange(y.shape[0]), ids[:, 0] * 0 - 1],
        y[:, ids[0] * 0, ids[0]],
        y[ids * 0, :, ids],
        W.T[ids],
        y.take_along_dim(ids[..., None], 2),
        F.embedding(ids, W.T),
        F.one_hot(ids, 6),
    ],
    "scatter": lambda y, ids: [y.scatter(2, ids[..., None], 7.0), y.scatter(2, ids[..., None], -y)],
    "new tensors": lambda y, ids: [
        torch.zeros(y.shape[:2]),
        y.new_ones(y.size(1)),
        torch.full_like(y, 2),
        torch.ones_like(ids),
        y.new_full((len(y),), y.shape[1]),
        torch.arange(y.shape[1]),
        torch.arange(1, y.shape[1], 2.0),
        torch.arange(y.shape[1], 0, -1),
        torch.eye(y.shape[1]),
        torch.tensor([y.shape[0], 2]),
        torch.linspace(0, 1, 5),
        V * 2,
    ],
    "sizes as numbers": lambda y, ids: [
        y / y.shape[1],
        y * y.shape[1] ** -0.5,
        y[:, : math.ceil(y.shape[1] / 3)],
        y[:, : min(y.shape[1], 4)],
        y * (y.numel() // 5),
    ],
    "items": lambda y, ids: [
        y * ids.max().item(),
        y / y.abs().max().item(),
        y[..., : ids.max() + 1],
        y[..., ids[0, 0]],
        torch.arange(ids.max() + 1),
    ],
    "a slice assigned": written(lambda z, y, ids: z.__setitem__((..., slice(1, None, 2)), y[..., :3])),
    "a step assigned": written(lambda z, y, ids: z.__setitem__((slice(None), -1), 0)),
    "a mask assigned": written(lambda z, y, ids: z.__setitem__(ids > 2, 9)),
    "places assigned": written(lambda z, y, ids: z.__setitem__((torch.arange(len(y)), 0, ids[:, 0]), y[:, 0, 0])),
    "in place": written(lambda z, y, ids: z.add_(y).clamp_(max=0.3).masked_fill_(y < 0, 1).unsqueeze_(0).div_(2)),
    "through a view": written(through_a_view),
    "convolution": layer(nn.Sequential(nn.Conv1d(6, 4, 3, 2, 2, 2, 2), nn.Conv1d(4, 4, 4, padding="same", groups=4))),
    "weight norm": layer(nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 1))),
    "planar convolution": layer(nn.Conv2d(2, 3, (3, 2), padding=1, padding_mode="replicate"), planar),
    "pooling": lambda y, ids: [
        F.max_pool1d(y.mT, 3, 2, 1),
        F.avg_pool1d(y, 2),
        F.avg_pool1d(y.mT, 3, 1, 1, count_include_pad=False),
        F.max_pool2d(planar(y), (1, 2)),
        F.avg_pool2d(planar(y), 3, 2, 1),
        F.max_pool1d(y[0], 2),
        F.lp_pool1d(y, 2, 2),
    ],
    "adaptive pooling": lambda y, ids: [
        F.adaptive_avg_pool1d(y.mT, 1),
        F.adaptive_max_pool1d(y.mT, 1),
        F.adaptive_avg_pool1d(y, 3),
        F.adaptive_avg_pool2d(planar(y), (None, 1)),
    ],
    "batch norm": layer(nn.BatchNorm1d(6)),
    "instance norm": layer(nn.InstanceNorm2d(2, affine=True), planar),
    "group norm": layer(nn.GroupNorm(2, 6)),
    "layer norm": layer(nn.Sequential(nn.LayerNorm(6), nn.RMSNorm(6)), lambda y: y),
    "resizing": lambda y, ids: [
        F.interpolate(y.mT, scale_factor=2),
        F.interpolate(y, size=9, mode="linear"),
        F.pixel_shuffle(planar(y).repeat(1, 2, 1, 1), 2),
    ],
    "transposed convolution": layer(nn.ConvTranspose1d(6, 4, 4, 3, 1, 1, groups=2)),
    "planar transposed convolution": layer(nn.ConvTranspose2d(2, 3, (3, 2), (2, 1), dilation=(1, 2)), planar),
    "spectra": lambda y, ids: [
        torch.fft.rfft(y).abs(),
        torch.view_as_real(torch.fft.rfft(y, 8) * torch.complex(y[..., :5], y[..., 1:]).conj()),
        torch.fft.irfft(torch.fft.rfft(y) * y[..., :4], 6),
    ],
    "a short-time transform and back": lambda y, ids: torch.istft(
        torch.stft(y.flatten(1), 6, 2, window=torch.hann_window(6), return_complex=True) * 2,
        6,
        2,
        window=torch.hann_window(6),
    ),
    "angles and sums": lambda y, ids: [torch.atan2(y, y.flip(-1)), y.atan(), y.cumsum(1), y.logsumexp(1)],
    "losses": lambda y, ids: [
        F.mse_loss(y, y * y),
        F.l1_loss(y, y * y, reduction="none"),
        F.binary_cross_entropy_with_logits(y, y.sigmoid()),
    ],
}
