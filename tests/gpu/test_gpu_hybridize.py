"""`hybridize` on a GPU, against the same on the CPU."""

import pytest
import torch
from teachers import QUICK, teacher, texts

import blockloom as bl
from blockloom.testing import assert_close


def test_it_chooses_as_well_as_the_cpu(cuda):
    expected = bl.hybridize(teacher(), texts(), max_cache=0.3, **QUICK).report
    actual = bl.hybridize(teacher().to(cuda), texts(), max_cache=0.3, **QUICK).report
    assert actual.cache <= 0.3
    assert actual.evaluation.kl == pytest.approx(expected.evaluation.kl, rel=0.1)  # close designs may change places


def test_a_distilled_hybrid_loads_on_a_cpu(cuda, tmp_path):
    result = bl.hybridize(teacher().to(cuda), texts(), tmp_path, max_cache=0.3, steps=3, **QUICK)
    ids = torch.arange(100).unsqueeze(0)
    with torch.no_grad():
        assert_close(result.model(ids.to(cuda)).logits.cpu(), bl.load(tmp_path)(ids).logits, 1e-3)
