"""Which of GGUF's encodings each tensor gets, and its bytes in that encoding.

Q8_0 and Q4_0 cut each row into blocks of 32 weights. A block is a float16 scale, followed by 32 whole numbers.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from blockloom.blocks import Linear
from blockloom.blocks.weight_formats import INT4, INT8, WeightFormat

from ...model import Model
from ...modules import formats_of, linear_layers
from ..mappings import WeightMapping
from ..savable import cast_checked
from ..stored import TensorToWrite
from .architectures import tensors

Weights = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]

_FLOATS: dict[Weights, torch.dtype] = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_QUANTIZED: dict[Weights, WeightFormat] = {"q4_0": INT4, "q8_0": INT8}  # our format with the same whole numbers
_PRECISE = ("ffn_gate_inp.weight", "ssm_conv1d.weight", "ssm_a")  # matrices that llama.cpp wants in float32
_BLOCK = 32


class EncodedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    encoding: Weights
    pieces: Iterable[Tensor]  # their bytes, one after another, are the file's


def own_encoding(model: Model) -> Weights:
    """That of the model's narrowest weights."""
    formats = formats_of(model).values()
    quantized = [name for name, format in _QUANTIZED.items() if format in formats]
    floats = [name for name, dtype in _FLOATS.items() if dtype == model.dtype]
    return next(iter(quantized + floats), "f32")


def encoded_tensors(model: Model, arch: str, weights: Weights) -> Iterator[EncodedTensor]:
    four_bit = _four_bit_layers(model) if weights == "q4_0" else []
    for tensor, mapping in tensors(model, arch):
        encoding = _encoding(tensor, weights)
        if encoding == "q4_0" and not (mapping and mapping.module in four_bit and _keeps_groups(mapping)):
            encoding = "q8_0"
        if mapping and (linear := mapping.linear) and linear.format and linear.format is _QUANTIZED.get(encoding):
            pieces = _copied_blocks(mapping, linear.format)
        else:
            pieces = map(partial(_rounded, encoding=encoding, name=tensor.name), tensor.pieces)
        yield EncodedTensor(tensor.name, tensor.shape, encoding, pieces)


def _encoding(tensor: TensorToWrite, weights: Weights) -> Weights:
    if len(tensor.shape) == 1 or tensor.name.endswith(_PRECISE):
        return "f32"
    return "f16" if weights in _QUANTIZED and tensor.shape[-1] % _BLOCK else weights


def _four_bit_layers(model: Model) -> list[Linear]:
    """Those that are int4. In a model that has none, all that may be quantised, except the head."""
    layers = linear_layers(model).values()
    head = model.embedding if model.spec.head.tied else model.head.out
    held = [linear for linear in layers if linear.format is INT4]
    return held or [linear for linear in layers if linear is not head and not linear.precise]


def _keeps_groups(mapping: WeightMapping) -> bool:
    """False if the file reorders the columns of an int4 matrix so that a block would need several of its scales."""
    linear = mapping.linear
    if not mapping.layout or linear is None or linear.format is not INT4:
        return True
    groups = (torch.arange(linear.shape[-1], dtype=torch.int32) // INT4.GROUP).expand(linear.shape)
    blocks = next(mapping.pieces(lambda index: groups[index])).reshape(-1, _BLOCK)
    return bool((blocks == blocks[:, :1]).all())


def _copied_blocks(mapping: WeightMapping, format: WeightFormat) -> Iterator[Tensor]:
    """The blocks of a quantised matrix, with its own whole numbers and scales."""
    weight, scale = mapping.tensor, mapping.module.get_buffer("scale")
    group = format.layout.group or mapping.shape[-1]
    by_group = scale if format.layout.group else scale.unsqueeze(-1)
    numbers = mapping.pieces(lambda index: format.dequantize(weight[index], torch.ones_like(scale[index])))
    scales = mapping.pieces(lambda index: by_group[index].repeat_interleave(group, dim=-1))  # one for each weight
    for piece, its_scales in zip(numbers, scales, strict=True):
        blocks = piece.reshape(-1, _BLOCK)
        codes = format.quantize(blocks, blocks.new_ones(format.layout.scale_shape(blocks.shape)))
        yield _block_bytes(its_scales.reshape(-1, _BLOCK)[:, :1], codes, mapping.name)


def _rounded(piece: Tensor, encoding: Weights, name: str) -> Tensor:
    import gguf

    values = cast_checked(piece, _FLOATS.get(encoding, torch.float32), name)
    if encoding == "q4_0":  # our search for scales loses less than the rule of the gguf package
        blocks = values.reshape(-1, _BLOCK)
        scales = INT4.search_scales(blocks, INT4.PEAKS)
        return _block_bytes(scales, INT4.quantize(blocks, scales), name)
    if encoding == "q8_0":
        cast_checked(values.abs().max() / 127, torch.float16, f"the scale of {name}")
        return torch.from_numpy(gguf.quantize(values.cpu().contiguous().numpy(), gguf.GGMLQuantizationType.Q8_0))
    return values


def _block_bytes(scales: Tensor, codes: Tensor, name: str) -> Tensor:
    """Each block's scale [blocks, 1], followed by its whole numbers as they are stored."""
    halves = cast_checked(scales, torch.float16, f"the scale of {name}").contiguous()
    return torch.cat([halves.view(torch.uint8), codes.view(torch.uint8)], dim=-1)
