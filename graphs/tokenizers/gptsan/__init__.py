"""GPTSAN-japanese's tokenizer, with the results of transformers 4.40.2, in time linear in the text."""

from .tokenizer import GPTSanTokenizer

__all__ = ["GPTSanTokenizer"]
