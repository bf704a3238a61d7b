"""The definition of each operation, in plain torch. Devices without a kernel run this code."""

import torch
import torch.nn.functional as F
from torch import Tensor

SCAN_CHUNK = 64


def rms_norm(x: Tensor, weight: Tensor, eps: float, group_size: int | None = None) -> Tensor:
    """RMSNorm over the last axis. With `group_size`, each group of channels by itself, as in Mamba-2."""
    groups = x.float().unflatten(-1, (-1, group_size or x.shape[-1]))
    normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)
    return (normed.flatten(-2) * weight.float()).to(x.dtype)


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x.float()).square().to(x.dtype)


def rope(x: Tensor, angles: Tensor) -> Tensor:
    """Turns the first half of each head of [seq, batch, heads, dim] with its second, by [seq, dim / 2].

    Every factor and product is rounded to x's dtype, as in Megatron and transformers.
    """
    cosine, sine = (each.to(x.dtype)[:, None, None] for each in (angles.cos(), angles.sin()))
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cosine - second * sine, second * cosine + first * sine), dim=-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The FP32 loss of each token: logits [..., vocabulary] and labels [...] give [...]."""
    flat = logits.float().reshape(-1, logits.shape[-1])
    return F.cross_entropy(flat, labels.reshape(-1), reduction="none").view(labels.shape)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[seq, batch, heads, dim] in, with k and v possibly on fewer heads; [seq, batch, heads * dim] out."""
    # A GPU's fused kernels take BF16 and accumulate in FP32. Upcasting there would only lose those kernels.
    dtype = q.dtype if q.is_cuda else torch.float32
    query, key, value = (t.permute(1, 2, 0, 3).to(dtype) for t in (q, k, v))
    out = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return out.to(q.dtype).permute(2, 0, 1, 3).flatten(2)


def mamba_conv_scan(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    head_size: int,
    groups: int,
) -> Tensor:
    """All of a Mamba-2 mixer between its input projection and its norm (Dao and Gu, arXiv:2405.21060).

    `zxbcdt` is [batch, seq, channels]: the gate z, then x, B and C, which are convolved, then one step size
    a head. `conv_weight` is [channels of x, B and C, width]; `dt_bias`, `A` (negative) and `D` are [heads].
    The result is [batch, seq, heads * head_size], already gated.
    """
    heads = A.shape[0]
    inner = heads * head_size
    z, xbc, dt = zxbcdt.float().split([inner, conv_weight.shape[0], heads], dim=-1)
    xbc = F.silu(_causal_conv(xbc, conv_weight, conv_bias))
    x = xbc[..., :inner].unflatten(-1, (groups, -1, head_size))
    B, C = xbc[..., inner:].unflatten(-1, (2, groups, -1)).unbind(-3)
    dt = F.softplus(dt + dt_bias.float()).unflatten(-1, (groups, -1))
    y = _scan(x * dt[..., None], dt * A.float().view(groups, -1), B, C)
    y = y + x * D.float().view(groups, -1, 1)
    return (y.flatten(2) * F.silu(z)).to(zxbcdt.dtype)


def _causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    seq, width = x.shape[1], weight.shape[1]
    padded = F.pad(x, (0, 0, width - 1, 0))
    start = x.new_zeros(()) if bias is None else bias.float()
    return sum((padded[:, tap : tap + seq] * weight[:, tap].float() for tap in range(width)), start)


def _scan(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """state = exp(log_decay) * state + x B^T and y = state C, a chunk of steps at a time.

    Axes: b batch, t and s time, g group, h head within its group, p head size, n state size.
    """
    state = x.new_zeros(x.shape[0], *x.shape[2:], B.shape[-1])
    outputs = []
    for xs, logs, Bs, Cs in zip(*(t.split(SCAN_CHUNK, dim=1) for t in (x, log_decay, B, C)), strict=True):
        logs = logs.permute(0, 2, 3, 1)
        between = _decay_between_steps(logs)
        since_start = logs.cumsum(-1).exp()
        weights = torch.einsum("btgn,bsgn->bgts", Cs, Bs)[:, :, None] * between
        within = torch.einsum("bghts,bsghp->btghp", weights, xs)
        carried = torch.einsum("bghpn,btgn->btghp", state, Cs) * since_start.permute(0, 3, 1, 2)[..., None]
        outputs.append(within + carried)
        at_end = xs * between[..., -1, :].permute(0, 3, 1, 2)[..., None]
        state = state * since_start[..., -1, None, None] + torch.einsum("bsghp,bsgn->bghpn", at_end, Bs)
    return torch.cat(outputs, dim=1)


def _decay_between_steps(logs: Tensor) -> Tensor:
    """[..., t, s]: the product of the decays of steps s + 1 to t, and 0 where s > t.

    Each entry sums its own logarithms. A difference of two running sums would cancel when A * dt is large.
    """
    terms = logs[..., None].expand(*logs.shape, logs.shape[-1]).tril(-1)
    return terms.cumsum(-2).exp().tril()
