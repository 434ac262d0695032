"""The selective scan in chunks, associative within each, for any device and with its own backward.

It is one opaque op to the compiler, so a graph's size doesn't depend on the length. Only the state at each chunk's
start is kept for the backward pass, which computes the others again. An export unrolls the same code instead.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..cpu.deferral import is_deferred

CHUNK = 32


def associative_scan(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """y and the last state, as `sequential_scan` gives them."""
    if torch.compiler.is_exporting() or is_deferred():  # the op imports Dynamo, which takes as long as the kernel would
        outputs, states = zip(*_chunks(u, step, a, b, c, h), strict=True)
        return torch.cat(outputs, dim=1), states[-1]
    y, last, _ = _forward(u, step, a, b, c, h)
    return y, last


def _recur(decay: Tensor, drive: Tensor, h: Tensor) -> Tensor:
    """Every `h[t] = decay[t] * h[t - 1] + drive[t]` along axis 1, in log(T) rounds. It may overwrite `drive`."""
    drive = _replace(drive, 0, 1, drive[:, :1] + decay[:, :1] * h.unsqueeze(1))
    distance, length = 1, drive.shape[1]
    decay = decay[:, 1:]  # for each token from `distance` on, the decay over that many tokens
    while distance < length:
        drive = _replace(drive, distance, length, torch.addcmul(drive[:, distance:], decay, drive[:, :-distance]))
        if 2 * distance < length:
            decay = decay[:, distance:] * decay[:, :-distance]
        distance *= 2
    return drive


def _replace(x: Tensor, start: int, stop: int, values: Tensor) -> Tensor:
    """`x` with these tokens replaced: in place, except in an export, where that would become a scatter."""
    if torch.compiler.is_exporting():
        return torch.cat([part for part in (x[:, :start], values, x[:, stop:]) if part.shape[1]], dim=1)
    x[:, start:stop] = values
    return x


def _chunk(u: Tensor, step: Tensor, a: Tensor, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """One chunk's decays and states, both [B, T, N, D]."""
    decay = (step[:, :, None] * a).exp()
    return decay, _recur(decay, (step * u)[:, :, None] * b[..., None], h)


def _chunks(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, h: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's outputs, and the state after it."""
    for start in range(0, u.shape[1], CHUNK):
        at = slice(None), slice(start, start + CHUNK)
        _, states = _chunk(u[at], step[at], a, b[at], h)
        h = states[:, -1]
        yield (states * c[at][..., None]).sum(2), h


def _empty_outputs(
    u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, h: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return u.new_empty(u.shape), h.new_empty(h.shape), h.new_empty((u.shape[1] + CHUNK - 1) // CHUNK, *h.shape)


@torch.library.custom_op("blockloom::associative_scan", mutates_args=())
def _forward(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y, last, starts = _empty_outputs(u, step, a, b, c, h)
    for index, (outputs, after) in enumerate(_chunks(u, step, a, b, c, h)):
        starts[index] = h
        h = after
        y[:, index * CHUNK : (index + 1) * CHUNK] = outputs
    return y, last.copy_(h), starts


def _zero_gradients(
    u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, starts: Tensor, d_y: Tensor, d_h: Tensor
) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor in (u, step, a, b, c, d_h)]


@torch.library.custom_op("blockloom::associative_scan_backward", mutates_args=())
def _backward(
    u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, starts: Tensor, d_y: Tensor, d_h: Tensor
) -> list[Tensor]:
    d_u, d_step, d_a, d_b, d_c, d_first = _zero_gradients(u, step, a, b, c, starts, d_y, d_h)
    for index in reversed(range(len(starts))):
        at = slice(None), slice(index * CHUNK, (index + 1) * CHUNK)
        decay, states = _chunk(u[at], step[at], a, b[at], starts[index])
        # The states' gradients obey the same recurrence, reversed, with each decay moved one token earlier.
        later = torch.cat([decay[:, 1:], torch.ones_like(decay[:, :1])], dim=1)
        d_states = _recur(later.flip(1), (d_y[at][:, :, None] * c[at][..., None]).flip(1), d_h).flip(1)
        d_h = d_states[:, 0] * decay[:, 0]
        d_exponent = d_states * decay * torch.cat([starts[index].unsqueeze(1), states[:, :-1]], dim=1)
        d_input = (d_states * b[at][..., None]).sum(2)
        d_u[at] = d_input * step[at]
        d_step[at] = d_input * u[at] + (d_exponent * a).sum(2)
        d_a += (d_exponent * step[at][:, :, None]).sum((0, 1))
        d_b[at] = (d_states * (step[at] * u[at])[:, :, None]).sum(3)
        d_c[at] = (states * d_y[at][:, :, None]).sum(3)
    return [d_u, d_step, d_a, d_b, d_c, d_first.copy_(d_h)]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], output[2])


_forward.register_fake(_empty_outputs)
_backward.register_fake(_zero_gradients)
_forward.register_autograd(lambda ctx, d_y, d_h, _: tuple(_backward(*ctx.saved_tensors, d_y, d_h)), setup_context=_save)
