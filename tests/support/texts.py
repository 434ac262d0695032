"""A tiny model that reads and writes text, with a chat template."""

import torch
from tiny import random_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from blockloom.specs import load_spec

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ mood }}: {% endif %}"
)


def text_tokenizer():
    """Every byte, a few longer tokens, and the end token."""
    merges = [("t", "h"), ("th", "e"), ('"', ":"), ('"', "}"), ("{", '"'), ("Ġ", "a"), ("1", "2")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def text_model(dtype=torch.float64):
    """Mamba and attention. The embedding has three rows more than the tokenizer has tokens."""
    tokenizer = text_tokenizer()
    spec = {
        "name": "texts",
        "vocab_size": len(tokenizer) + 3,
        "hidden_size": 24,
        "num_layers": 2,
        "head": {"tied": False},  # a random model with a tied head only repeats its input
        "blocks": {
            "ssm": {"kind": "mamba", "state_size": 5, "dt_rank": 3},
            "attn": {"kind": "attention", "num_heads": 4, "num_kv_heads": 2, "head_dim": 10, "rope": True},
            "dense": {"kind": "mlp", "intermediate_size": 21},
        },
        "schedule": {"mixer": [{"pattern": ["ssm", "attn"]}], "ffn": [{"use": "dense"}]},
    }
    model = random_model(load_spec(spec), dtype)
    model.set_tokenizer(tokenizer)
    return model
