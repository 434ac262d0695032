"""Linear attention in chunks, for any device: matrix products within each, and the recurrence only between them.

It is one opaque op to the compiler, so a graph's size doesn't depend on the length. The backward pass keeps only the
inputs, and computes the rest again. An exported program gets the plain operations instead.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..cpu.deferral import is_deferred

CHUNK = 64

_NOTHING_LEFT = -1e4  # a log decay whose exponential is zero in every dtype


def chunked_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, h: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    """The same result as `sequential_attention`: the outputs, and the last state."""
    arguments = q, k, v, log_decay, rate, h, delta
    if torch.compiler.is_exporting() or is_deferred():  # the op imports Dynamo, which takes as long as the kernel would
        return _attend(*arguments)
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return _forward(*arguments)
    with torch.autocast(q.device.type, enabled=False):  # the op's backward would refuse a caller's saved-tensor hooks
        return checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, h: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    length, groups = q.shape[1:3]
    size = min(CHUNK, length)

    def chunks(x: Tensor) -> Tensor:
        """Pad with zeros to whole chunks. Such a token neither decays the state nor writes to it."""
        x = F.pad(x, (0, 0, 0, 0, 0, -length % size)) if length % size else x
        return rearrange(x, "b (chunk t) (group head) d -> b chunk group head t d", t=size, group=groups)

    by_channel = log_decay.ndim == 4
    log_decay = log_decay if by_channel else log_decay.unsqueeze(-1)
    q, k, v, log_decay, rate = map(chunks, (q, k, v, log_decay, rate.unsqueeze(-1)))
    decayed_dots = _decayed_dots_by_channel if by_channel else _decayed_dots
    (qk, *kk), to_end = decayed_dots([q, k] if delta else [q], k, log_decay)
    from_start = log_decay.cumsum(-2).exp()

    writes = rate * v
    if delta:  # a write is corrected by the chunk's earlier ones, and by the state at its start
        corrected = _unit_inverse(rate * kk[0])
        writes, recalls = corrected @ writes, (corrected @ (rate * from_start * k)).unbind(1)
    h, starts, written = h.unflatten(1, (groups, -1)), [], []
    pieces = (tensor.unbind(1) for tensor in (from_start[..., -1:, :].mT, (to_end * k).mT, writes))
    for index, (rescale, keys, write) in enumerate(zip(*pieces, strict=True)):
        starts.append(h)
        written.append(write - recalls[index] @ h if delta else write)
        h = rescale * h + keys @ written[-1]
    y = (from_start * q) @ torch.stack(starts, dim=1) + qk @ torch.stack(written, dim=1)
    y = rearrange(y, "b chunk group head t d -> b (chunk t) (group head) d")
    return y[:, :length], h.flatten(1, 2)


def _decayed_dots(readers: list[Tensor], k: Tensor, log_decay: Tensor) -> tuple[list[Tensor], Tensor]:
    """For each x of `readers`, [..., t, s]: x[t] . k[s], decayed from token s to token t, and zero where s is later.

    The second result is the decay from after each token to the chunk's end, in the shape of `log_decay`.
    """
    token = torch.arange(k.shape[-2], device=k.device)
    lag = token.unsqueeze(1) - token
    # The decay's log is summed from s on: a difference of running sums would lose digits.
    between = torch.where(lag > 0, log_decay, 0).cumsum(-2).exp() * (lag >= 0)
    return [between * (x @ k.mT) for x in readers], between[..., -1:, :].mT


def _decayed_dots_by_channel(readers: list[Tensor], k: Tensor, log_decay: Tensor) -> tuple[list[Tensor], Tensor]:
    """The same where each channel has its own decay, which must then be applied before the dot product.

    Each round takes the pairs of tokens in two neighbouring blocks, and decays both up to the border between the
    blocks. So no factor exceeds one, as it would if all keys were decayed back to the chunk's start.
    """
    token = torch.arange(k.shape[-2], device=k.device)
    lag = token.unsqueeze(1) - token
    log_decay = log_decay.clamp(min=_NOTHING_LEFT)  # the sums below multiply it by zeros

    def decay(over: Tensor) -> Tensor:
        """For each token t, the product of the decays of the tokens s where `over[t, s]`."""
        return (over.to(log_decay.dtype) @ log_decay).exp()

    dots, size = [(x * k).sum(-1, keepdim=True) * (lag == 0) for x in readers], 1
    while size < len(token):
        block = token // size
        same_block = block.unsqueeze(1) == block
        from_border, keys = decay(same_block & (lag >= 0)), decay(same_block & (lag < 0)) * k
        dots = [dot + ((from_border * x) @ keys.mT) * _joins(block) for dot, x in zip(dots, readers, strict=True)]
        size *= 2
    return dots, decay(lag < 0)


def _joins(block: Tensor) -> Tensor:
    """[t, s], true where s lies in an even block and t in the next one."""
    return (block.unsqueeze(1) == block + 1) & (block % 2 == 0)


def _unit_inverse(m: Tensor) -> Tensor:
    """The inverse of the matrix that has ones on its diagonal and `m` below it.

    Each round joins pairs of inverted diagonal blocks. A power series would be shorter, but overflows when keys repeat.
    """
    index = torch.arange(m.shape[-1], device=m.device)
    inverse, size = (index.unsqueeze(1) == index).to(m.dtype), 1
    while size < m.shape[-1]:
        inverse, size = inverse - inverse @ (m * _joins(index // size)) @ inverse, 2 * size
    return inverse


@torch.library.custom_op("blockloom::chunked_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, h: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    with torch.autocast(q.device.type, enabled=False):
        y, last = _attend(q, k, v, log_decay, rate, h, delta)
    return _dense(y), _dense(last)


@torch.library.custom_op("blockloom::chunked_attention_backward", mutates_args=())
def _backward(inputs: list[Tensor], delta: bool, d_y: Tensor, d_h: Tensor) -> list[Tensor]:
    with torch.autocast(d_y.device.type, enabled=False):
        pull_back = torch.func.vjp(partial(_attend, delta=delta), *inputs)[1]
        return [_dense(gradient) for gradient in pull_back((d_y, d_h))]


def _dense(x: Tensor) -> Tensor:
    """A copy with exactly the strides of the fake implementation. `contiguous()` ignores axes of length one."""
    return x.new_empty(x.shape).copy_(x)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.delta = inputs
    ctx.save_for_backward(*tensors)


_forward.register_fake(lambda q, k, v, log_decay, rate, h, delta: (v.new_empty(v.shape), h.new_empty(h.shape)))
_backward.register_fake(lambda inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs])
_forward.register_autograd(
    lambda ctx, d_y, d_h: (*_backward(list(ctx.saved_tensors), ctx.delta, d_y, d_h), None), setup_context=_save
)
