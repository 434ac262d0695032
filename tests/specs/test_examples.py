"""The example specs build and run, and the manual keeps up with the fields."""

import math
import re
from pathlib import Path

import pytest
import torch
from tiny import KINDS, noise, tokens

from blockloom.graphs.building import build
from blockloom.specs import estimate, load_spec, presets
from blockloom.specs.loading import parse_yaml
from blockloom.testing import assert_close

ROOT = Path(__file__).parents[2]
SPECS = sorted(path for path in ROOT.glob("examples/*.yaml") if not path.name.startswith("search"))


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.name)
@torch.no_grad()
def test_an_example_builds_and_runs(path):
    spec, ids = load_spec(path), tokens(2, 6)
    model, spout = build(spec), spec.spout and noise(2, spec.spout.size)
    prefix = (torch.arange(6) < torch.tensor([[3], [2]])) & spec.prefix_lm
    out, cache = model(ids, labels=ids, token_type_ids=prefix, spout=spout), model.new_cache(2, 7)
    assert float(out.loss) == pytest.approx(math.log(spec.vocab_size), rel=0.2)  # a fresh model knows nothing
    model(ids[:, :5], token_type_ids=prefix[:, :5], spout=spout, cache=cache)
    assert_close(model(ids[:, 5:], cache=cache).logits, out.logits[:, 5:])


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/designs/*.yaml")), ids=lambda path: path.stem)
def test_the_page_of_designs_gives_their_costs(path):
    spec, page = load_spec(path), (ROOT / "docs/designs.md").read_text("utf-8")
    short, long = estimate(spec, 512), estimate(spec, "32k")
    assert long.parameters == sum(weight.numel() for weight in build(spec, device="meta").parameters())
    assert long.parameters == pytest.approx(300e6, rel=0.005)
    (row,) = (line for line in page.splitlines() if f"(../examples/designs/{path.name})" in line)
    sizes = (
        spec.num_layers,
        spec.blocks["dense"].intermediate_size,
        long.kv_cache_bytes / 2**20,
        long.state_bytes / 2**20,
    )
    flops = short.flops_per_token / 1e9, long.flops_per_token / 1e9
    assert row.strip("| ").split(" | ")[2:] == [*(f"{size:,.0f}" for size in sizes), *(f"{each:.2f}" for each in flops)]


def test_the_manual_names_every_kind_and_preset():
    def quoted(*pages):
        return {
            name for page in pages for name in re.findall(r"`([\w.-]+)`", (ROOT / "docs" / page).read_text("utf-8"))
        }

    assert set(presets()) <= quoted("specs.md", "families.md")
    assert set(KINDS) <= quoted("blocks.md")


def test_the_manuals_spec_is_the_preset():
    listing = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/specs.md").read_text(encoding="utf-8"), re.DOTALL)
    assert load_spec(parse_yaml(listing[1], "docs")).layers == load_spec("jamba-mini").layers
