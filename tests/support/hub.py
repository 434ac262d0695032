"""Published models, for tests that are skipped where the hub cannot be reached."""

import pytest

import blockloom as bl


def load_or_skip(source="HuggingFaceTB/SmolLM2-135M-Instruct"):
    try:
        return bl.load(source, dtype="float32")
    except bl.CheckpointError as error:
        if "the hub did not serve it" not in str(error):
            raise
        pytest.skip(str(error))
