"""Text to ids and back. Importing this package imports neither torch nor transformers."""

from .gptsan import GPTSanTokenizer
from .loading import TOKENIZER_FILES, has_tokenizer, load_tokenizer
from .protocol import Tokenizer
from .stream import TextStream

__all__ = ["TOKENIZER_FILES", "GPTSanTokenizer", "TextStream", "Tokenizer", "has_tokenizer", "load_tokenizer"]
