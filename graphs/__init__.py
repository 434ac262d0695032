"""Assembling a model: layers, cache, heads, losses, checkpoints and tokenizers."""
