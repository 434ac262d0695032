"""The example specs build and run, and the manual keeps up with the fields."""

import math
import re
from pathlib import Path

import pytest
import torch
from tiny import noise, tokens

from blockloom.graphs.building import build
from blockloom.specs import BLOCK_SPECS, ModelSpec, load_spec, presets
from blockloom.specs.kinds import RopeScaling, RopeSpec
from blockloom.specs.loading import parse_yaml
from blockloom.specs.options import HeadSpec, NormSpec, SpoutSpec
from blockloom.specs.schedule import Rule
from blockloom.testing import assert_close

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
@torch.no_grad()
def test_an_example_builds_and_runs(path):
    spec, ids = load_spec(path), tokens(2, 6)
    model, spout = build(spec), spec.spout and noise(2, spec.spout.size)
    prefix = (torch.arange(6) < torch.tensor([[3], [2]])) & spec.prefix_lm
    out, cache = model(ids, labels=ids, token_type_ids=prefix, spout=spout), model.new_cache(2, 7)
    assert float(out.loss) == pytest.approx(math.log(spec.vocab_size), rel=0.2)  # a fresh model knows nothing
    model(ids[:, :5], token_type_ids=prefix[:, :5], spout=spout, cache=cache)
    assert_close(model(ids[:, 5:], cache=cache).logits, out.logits[:, 5:])


def test_the_manual_names_every_field_kind_and_preset():
    classes = [ModelSpec, Rule, NormSpec, SpoutSpec, HeadSpec, RopeSpec, RopeScaling, *BLOCK_SPECS.values()]
    elsewhere = re.findall(r"`([\w-]+)`", (ROOT / "docs/families.md").read_text(encoding="utf-8"))
    names = {name for cls in classes for name in cls.model_fields} | {*BLOCK_SPECS} | (set(presets()) - set(elsewhere))
    quoted = re.findall(r"[`.]([\w-]+)(?=`)", (ROOT / "docs/specs.md").read_text(encoding="utf-8"))
    assert names - set(quoted) == set()


def test_the_manuals_spec_is_the_preset():
    listing = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/specs.md").read_text(encoding="utf-8"), re.DOTALL)
    assert load_spec(parse_yaml(listing[1], "docs")).layers == load_spec("jamba-mini").layers
