"""Write a small GPTSAN vocabulary, and what transformers 4.40.2 makes of it, into `tokenizer/`.

Run it with a Python that has transformers 4.40.2. The text generators need only the standard library.
"""

import json
import random
import string
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "tokenizer"

# The order plants each kind of tie: a short match that beats a longer one, the reverse, and a spelling on two lines.
WORDS = [
    "学校,學校",
    "山",
    "山川",
    "川の水",
    "川の",
    "ねこ,ネコ",
    "ね",
    "こ,こ々",
    "ね,ネ",
    "<a",
    "水,氷水,氷",
    "ー,―",
    ",",
]
CHARS = "学校川のは円万千億年月日、。→" + "".join(sorted(set(string.printable[:94]) - set(",>")))
MARKERS = "<BR> <SP> <TAB> <URL> <EMAIL> <TEL> <DATE> <PRICE> <BLOCK> <KIGOU> <U2000U2BFF>"
CONTROLS = "startoftext inputmask separator nottoken bagoftoken segmenter endoftext"
EMOJI = {
    "🐈": 1,
    "🐈\u200d⬛": 2,
    "☀\ufe0f": 2,
    "☀": 2,
    "🇳🇴": 3,
    "🇴🇲": 3,
    "🇲🇳": 1,
    "7\u20e3": 3,
    "o_o)/": 1,
    "(o_o)": 2,
}
TOKENS = [*MARKERS.split(), "<|emoji1|>", "<|emoji2|>", "<|emoji3|>", *(f"<|{name}|>" for name in CONTROLS.split())]

SCRIPTS = [
    *((0, 0x7F), (0x80, 0x24F), (0x2B0, 0x3FF), (0x400, 0x4FF), (0x590, 0x6FF), (0x900, 0x97F), (0xE00, 0xE7F)),
    *((0x1FF0, 0x2C10), (0x24F0, 0x25AF), (0x3000, 0x30FF), (0x3200, 0x33FF), (0x4E00, 0x9FFF), (0xAC00, 0xD7A3)),
    *((0xFE00, 0xFFFF), (0x1F1E6, 0x1F1FF), (0x1F300, 0x1FAFF), (0x20000, 0x2A6DF)),
]
THEMES = [
    [*"0019５,,,千万億円", "000", ",000", ",100", "ドル", "ユーロ", "(税込)", "(税抜)", "+tax"],
    [*"01239２/-年月日時分:㈪㈰", "2021", "2020/", "1999-", "2012年", "12", "(月)", "(日)"],
    [*"0139２年月日㍻㍾㋿:", "令和", "明治", "3年", "4月", "令和3年1２", "31日"],
    [*"0123456789()-", "03", "1234"],
    [*"aZ0._+-@@é ", ".jp", "http://", "https://", "ftp://", *string.punctuation],
    [*"─╿▀▟■<> \u3000\t\r\n—−", "\r\n", "<|byte227|>", "<|byte129|>", "<|", "|>", "<BL", *TOKENS],
    [*"   .?!,'nts", "'m", "'ve", "'re", "n't"],
]


def random_text(rng: random.Random, words: list[str], emoji: list[str]) -> str:
    """A few stretches, each from one script or from the fragments that one rule reacts to."""
    parts = []
    for _ in range(rng.randint(1, 3)):
        pool = rng.choice([words, words, emoji, [*"".join(rng.sample(emoji, 3))], None, None, *THEMES])
        low, high = rng.choice(SCRIPTS)
        parts += [rng.choice(pool) if pool else chr(rng.randint(low, high)) for _ in range(rng.randint(0, 10))]
    return "".join(parts)


def random_ids(rng: random.Random, size: int) -> list[int]:
    """Mostly from the end of the vocabulary, where the byte and control tokens are."""
    return [rng.randrange(size - rng.choice([size, 280, 7]), size) for _ in range(rng.randint(0, 12))]


def calls() -> list[dict[str, Any]]:
    """Calls of each kind, as `{"method", "args", "kwargs"}`. JSON has no tuples, so `"tuples"` asks for them."""
    batch, pairs = ["山川の水", "ねこ", ""], [["山", "学校は、"], ["川の水はネコ", "。"]]
    chat = [{"role": "user", "content": "ねこは"}, {"role": "assistant", "content": "山"}]
    cases: list[tuple[str, list[Any], dict[str, Any]]] = [
        ("__call__", ["ねこ"], {"prefix_text": "山<|inputmask|>水"}),
        ("__call__", ["ね<|segmenter|>こ"], {"prefix_text": "山"}),
        ("__call__", ["ねこ"], {"add_sep_token": False}),
        ("__call__", ["ねこ"], {"add_special_tokens": False, "prefix_text": "山"}),
        ("__call__", ["ねこ", "山"], {"prefix_text": "水"}),
        ("__call__", ["abcdef"], {"max_length": 4}),
        ("__call__", ["ab"], {"prefix_text": "cdefg", "max_length": 4, "truncation": True}),
        ("__call__", [batch], {"return_token_type_ids": False, "return_attention_mask": False}),
        ("__call__", [batch], {"padding": True, "pad_to_multiple_of": 4}),
        ("__call__", [batch], {"padding": "max_length", "max_length": 4, "truncation": True}),
        ("__call__", [batch, batch[::-1]], {"padding": "longest"}),
        ("__call__", [pairs], {"padding": True}),
        ("__call__", ["abcde", "xyz"], {"truncation": "only_first", "max_length": 8}),
        ("__call__", ["abcde", "xyz"], {"truncation": "only_second", "max_length": 9}),
        *(("__call__", [a, b], {"max_length": n}) for a, b in (("abcde", "x"), ("a", "vwxyz")) for n in (1, 4, 5, 8)),
        ("encode", ["學校"], {"prefix_text": "🐈"}),
        ("tokenize", ["學校 ネコé🐈"], {"prefix_text": "氷"}),
        ("convert_tokens_to_ids", [["學校", "absent", ","]], {}),
        ("convert_ids_to_tokens", [[0, 5, 12]], {}),
        ("convert_tokens_to_string", [["學校", "<|bagoftoken|>", "<SP>", ".", "<|emoji2|>", "<|byte65|>"]], {}),
        ("create_token_type_ids_from_sequences", [[1, 2], [3]], {}),
        ("apply_chat_template", [chat], {}),
        ("apply_chat_template", [chat], {"tokenize": False, "add_generation_prompt": True}),
        ("apply_chat_template", [[chat, chat[:1]]], {"padding": True, "return_dict": True}),
    ]
    listed = [{"method": method, "args": args, "kwargs": kwargs} for method, args, kwargs in cases]
    return [*listed, {"method": "__call__", "args": [pairs], "kwargs": {"padding": True}, "tuples": True}]


def run(tokenizer: Any, call: dict[str, Any]) -> Any:
    args = [[tuple(row) for row in call["args"][0]]] if call.get("tuples") else call["args"]
    result = getattr(tokenizer, call["method"])(*args, **call["kwargs"])
    return dict(result) if hasattr(result, "keys") else result


def main() -> None:
    import transformers

    assert transformers.__version__ == "4.40.2", transformers.__version__
    FOLDER.mkdir(exist_ok=True)
    lines = [*WORDS, *CHARS, *TOKENS[:-7], *(f"<|byte{value}|>" for value in range(256)), *TOKENS[-7:]]
    (FOLDER / "vocab.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    emoji = {
        "emoji": {face: f"<|emoji{kind}|>" for face, kind in EMOJI.items()},
        "emoji_inv": {"<|emoji1|>": "🐈", "<|emoji2|>": "(o_o)", "<|emoji3|>": "🇳🇴"},
    }
    (FOLDER / "emoji.json").write_text(json.dumps(emoji) + "\n", encoding="utf-8")

    def load(**options: Any) -> Any:
        return transformers.GPTSanJapaneseTokenizer.from_pretrained(FOLDER, **options)

    rng = random.Random(0)
    plain, cleaning = load(), load(do_clean_text=True)
    words = [*",".join(WORDS[:-1]).split(","), *"学校川の"]
    cases = []
    for text in (random_text(rng, words, list(EMOJI)) for _ in range(150)):
        ids = plain.encode(text)
        cases.append({"text": text, "ids": ids, "cleaned": cleaning.encode(text), "decoded": plain.decode(ids)})
    for ids in (random_ids(rng, len(lines)) for _ in range(60)):
        cases.append({"ids": ids, "decoded": plain.decode(ids), "skipped": plain.decode(ids, skip_special_tokens=True)})
    for options in ({}, {"padding_side": "left", "truncation_side": "left", "pad_token": "<|endoftext|>"}):
        tokenizer = load(**options)
        cases += [call | {"options": options, "result": run(tokenizer, call)} for call in calls()]
    rows = (json.dumps(case, separators=(",", ":")) + "\n" for case in cases)
    (FOLDER / "expected.jsonl").write_text("".join(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
