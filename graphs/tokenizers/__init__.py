"""Text to ids and back. Importing this package imports neither torch nor transformers."""

from .files import TOKENIZER_FILES, has_tokenizer
from .gptsan import GPTSanTokenizer
from .loading import load_tokenizer
from .protocol import Tokenizer
from .stream import TextStream

__all__ = ["TOKENIZER_FILES", "GPTSanTokenizer", "TextStream", "Tokenizer", "has_tokenizer", "load_tokenizer"]
