"""Training on a GPU, against the same on the CPU."""

import pytest
import torch
from tiny import mixture, random_model, tokens

import blockloom as bl
from blockloom.testing import assert_close

SHORT = {"steps": 20, "batch_size": 64, "length": 20, "pairs": 4, "learning_rate": 3e-3}


def test_gradients_equal_the_cpus(cuda):
    exact, model, ids = random_model(mixture()), random_model(mixture(), torch.float32).to(cuda), tokens(3, 40)
    for each in (exact, model):
        each(ids, labels=ids).loss.backward()
    for actual, expected in zip(model.parameters(), exact.parameters(), strict=True):
        if expected.grad is not None:
            assert_close(actual.grad.cpu(), expected.grad, 1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 2e-2)])
def test_a_run_follows_the_cpus(cuda, tmp_path, precision, tolerance):
    expected = bl.train(mixture(), "mqar", **SHORT)
    actual = bl.train(mixture(), "mqar", tmp_path, device=cuda, precision=precision, **SHORT)
    assert actual.after.loss == pytest.approx(expected.after.loss, rel=tolerance)
    assert actual.after.loss < actual.before.loss
