"""The schedule as an SVG: a row for each block, with a filled cell in each layer that holds it.

Cells with the same letter in a row share their weights. A note after the row says what else sets its wiring apart.
"""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Protocol

from .block import BlockSpec
from .layers import Branch, LayerSpec
from .problems import clip, printable
from .wiring import weight_set_letters, wiring_notes

_LAYERS_PER_BAND = 64
_MARGIN, _ROW, _CHARACTER = 14, 22, 7.3  # pixels; the last is a letter's width in 12-pixel monospace
_INK, _FAINT, _EMPTY = "#1f2328", "#656d76", "#eef0f3"
_COLOURS = {"mixer": ("#0072b2", "#d55e00", "#56b4e9", "#6f42c1"), "ffn": ("#009e73", "#e69f00", "#cc79a7", "#8c6d31")}


class Drawable(Protocol):
    """The parts of a `ModelSpec` that the picture shows."""

    @property
    def name(self) -> str: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def num_layers(self) -> int: ...

    @property
    def blocks(self) -> Mapping[str, BlockSpec]: ...

    @property
    def layers(self) -> Sequence[LayerSpec]: ...

    @property
    def branches(self) -> Sequence[Branch]: ...

    @property
    def uses(self) -> Mapping[str, int]: ...


def draw(specs: Sequence[Drawable], titles: Sequence[str] = ()) -> str:
    """One picture, with the specs one under another at the same scale."""
    columns = min(_LAYERS_PER_BAND, max(spec.num_layers for spec in specs))
    pitch = min(28, 768 // columns)
    left = _MARGIN + 10 + max(_width(_label(spec, name)) for spec in specs for name in spec.uses)
    parts, y, width = [], _MARGIN, left + columns * pitch + _MARGIN
    for spec, title in zip(specs, titles or [spec.name for spec in specs], strict=True):
        title = f"{printable(clip(title))}: {spec.num_layers} layers, hidden size {spec.hidden_size:,}"
        parts.append(_text(_MARGIN, y + 12, title, f'fill="{_INK}" font-weight="bold"'))
        width, y = max(width, _width(title) + 2 * _MARGIN), y + _ROW
        colours, letters, notes = _colours(spec), weight_set_letters(spec.branches), wiring_notes(spec.branches)
        width = max([width, *(left + columns * pitch + 8 + _width(note) + _MARGIN for note in notes.values())])
        for start in range(0, spec.num_layers, _LAYERS_PER_BAND):
            layers = range(start, min(start + _LAYERS_PER_BAND, spec.num_layers))
            here = {name for index in layers for name in spec.layers[index].names}
            rows = {name: colour for name, colour in colours.items() if name in here}
            parts += _band(spec, layers, rows, letters, left, y, pitch)
            for row, name in enumerate(rows, 1):
                if name in notes:
                    x = left + len(layers) * pitch + 8
                    parts.append(_text(x, y + row * _ROW + 14, notes[name], f'fill="{_FAINT}"'))
            y += (len(rows) + 1) * _ROW + 6
        y += 8
    size = f'width="{width}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {y}" role="img"'
    font = 'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="12"'
    return "\n".join([f"{head} {font}>", f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _band(
    spec: Drawable,
    layers: range,
    rows: dict[str, str],
    letters: Mapping[tuple[int, str], str],
    left: int,
    top: int,
    pitch: int,
) -> Iterator[str]:
    for column in range(0, len(layers), 1 if pitch >= 20 and layers.stop <= 100 else 4):
        x = left + column * pitch + (pitch - 2) // 2
        yield _text(x, top + 15, str(layers[column]), f'fill="{_FAINT}" font-size="10" text-anchor="middle"')
    for row, (name, colour) in enumerate(rows.items(), 1):
        y, label = top + row * _ROW, _label(spec, name)
        yield _text(_MARGIN, y + 14, label, f'fill="{_INK}"')
        # One dashed line draws all the empty cells, which keeps a deep model's file small.
        dashes = f'stroke="{_EMPTY}" stroke-width="{_ROW - 2}" stroke-dasharray="{pitch - 2} 2"'
        yield f'<path d="M{left} {y + _ROW // 2 - 1}h{len(layers) * pitch}" {dashes}/>'
        for column, index in enumerate(layers):
            if name in spec.layers[index].names:
                cell = f'x="{left + column * pitch}" y="{y}" width="{pitch - 2}" height="{_ROW - 2}" fill="{colour}"'
                yield f"<rect {cell}><title>layer {index}: {escape(label)}</title></rect>"
                if letter := letters.get((index, name)):
                    middle = left + column * pitch + (pitch - 2) // 2
                    yield _text(middle, y + 14, letter, 'fill="#fff" text-anchor="middle"')


def _colours(spec: Drawable) -> dict[str, str]:
    colours: dict[str, str] = {}
    for slot, palette in _COLOURS.items():
        names = [name for name in spec.uses if spec.blocks[name].slot == slot]
        colours |= {name: palette[index % len(palette)] for index, name in enumerate(names)}
    return colours


def _label(spec: Drawable, name: str) -> str:
    kind = spec.blocks[name].kind
    return printable(name if name == kind else f"{clip(name, 24)} ({kind})")


def _width(text: str) -> int:
    return round(_CHARACTER * sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text))


def _text(x: int, y: int, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
