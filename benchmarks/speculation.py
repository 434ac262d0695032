"""Decoding with and without speculation: `python benchmarks/speculation.py [SOURCE]`.

Each reply is timed from its first token to its last. The two engines take turns token by token, so that a change in the
machine's speed affects both. A reply that loops would flatter speculation, so it is left out, as is one that differs
between the engines.

A chat model answers in its own words. In the scripted tasks a logits processor dictates the reply, so they run on a
spec with random weights too.
"""

import argparse
import statistics
import time
from typing import Any

import torch

import blockloom as bl
from blockloom.models import obtain
from blockloom.specs.loading import is_checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The lighthouse on Carrow Point was built in 1871, after three ships were lost on the reef in a single winter. "
    "Its first keeper, Martha Ellery, lived there for thirty years with her two sons and a goat. Every evening she "
    "climbed the ninety steps to trim the wick, and every morning she wrote the weather in a green notebook. When the "
    "lamp was made electric, the notebooks went to the town library, where scientists now read them to learn how the "
    "storms along that coast have changed."
)
LETTER = (
    "Dear Ms Okafor, thank you for your letter of the ninth of March. We have looked into the delivry that you "
    "mention, and found that the parcel was sent to our old warehouse by mistake. A new one left this morning and "
    "shoud reach you by Friday. We will of course refund the postage, and we enclose a voucher for your next order. "
    "Please accept our apologies for the troble, and write to me directly if anything else goes wrong."
)
CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order.status != "cancelled":
            totals[order.customer] = totals.get(order.customer, 0) + order.price * order.quantity
    best = max(totals, key=totals.get)
    return best, totals[best], sum(totals.values()) / len(totals)
"""
EDITS = {"1871": "1868", "three": "five", "thirty": "twenty", "goat": "parrot", "green": "leather", "town": "county"}

Call = dict[str, Any]  # the arguments of `Engine.stream`


def chat_tasks() -> dict[str, list[Call]]:
    def ask(text: str, **options: float) -> Call:
        return {"input_ids": text, "max_new_tokens": 128, "chat": True, **options}

    return {
        "quoting": [
            ask(f"Repeat this text exactly, word for word:\n\n{STORY}"),
            ask(f"Copy the following letter without changing anything:\n\n{LETTER}"),
        ],
        "editing": [
            ask(f"Correct the spelling mistakes in this letter, and keep everything else:\n\n{LETTER}"),
            ask(f"Add comments to this Python function:\n\n```python\n{CODE}```"),
        ],
        "free text": [
            ask("Why is the sky blue?", temperature=0.7, seed=0),
            ask("What should I see on a first visit to Rome?", temperature=0.7, seed=0),
            ask("Write a short story about a fox who finds a key.", temperature=0.7, seed=0),
            ask("Explain how vaccines work.", temperature=0.7, seed=0),
        ],
    }


def scripted_tasks(vocab_size: int) -> dict[str, list[Call]]:
    tokenizer = bl.load_tokenizer(SMOLLM2)

    def dictate(prompt: str, reply: str) -> Call:
        start, rest = ([token % vocab_size for token in tokenizer.encode(text)] for text in (prompt, reply))
        script = torch.tensor(start + rest)

        def processor(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.index_fill_(1, script[ids.shape[1]].to(scores.device), 1e4)

        return {"input_ids": [start], "max_new_tokens": len(rest), "logits_processor": processor, "ignore_eos": True}

    edited = STORY
    for old, new in EDITS.items():
        edited = edited.replace(old, new)
    return {
        "scripted quote": [dictate(f"{LETTER}\n\n", LETTER)],
        "scripted edit of six words": [dictate(f"{STORY}\n\n", edited)],
        "scripted free text": [dictate(LETTER, STORY)],
    }


def loops(reply: list[int]) -> bool:
    """Whether any run of ten tokens occurs twice."""
    runs = [tuple(reply[start : start + 10]) for start in range(len(reply) - 9)]
    return len(set(runs)) < len(runs)


def seconds(engines: list[bl.Engine], call: Call) -> list[float]:
    """The time that each engine takes after its first token."""
    streams, spent = [engine.stream(**call) for engine in engines], [0.0] * len(engines)
    pieces = [next(stream) for stream in streams]
    while pieces[0] is not None:
        for index, stream in enumerate(streams):
            start = time.perf_counter()
            pieces[index] = next(stream, None)
            spent[index] += time.perf_counter() - start
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOLLM2)
    parser.add_argument("--quantize")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scripted", action="store_true", help="only the scripted tasks")
    options = parser.parse_args()
    is_trained = is_checkpoint(options.source)
    model = obtain(options.source, None, None, options.device, options.quantize, "bfloat16")
    engines = [bl.Engine(model, 1, backend="inductor", prefix_cache_bytes=0, speculate=way) for way in (None, "lookup")]
    tasks = (chat_tasks() if is_trained and not options.scripted else {}) | scripted_tasks(model.spec.vocab_size)

    for task, calls in tasks.items():
        tokens, spent = 0, [0.0, 0.0]
        for call in calls:
            plain, drafted = (engine.complete(**call, logprobs=None)[0] for engine in engines)  # this warms them up
            if loops(plain.token_ids) or plain.token_ids != drafted.token_ids:
                print(f"  left out: {'the reply loops' if loops(plain.token_ids) else 'the replies differ'}")
                continue
            runs = [seconds(engines, call) for _ in range(options.repeats)]
            medians = [statistics.median(own) for own in zip(*runs, strict=True)]
            accepted = f"{drafted.accepted_tokens} of {drafted.drafted_tokens} draft tokens accepted"
            print(f"  {len(plain.token_ids)} tokens, {accepted}: {medians[0] / medians[1]:.2f}x", flush=True)
            tokens += len(plain.token_ids) - 1
            spent = [total + median for total, median in zip(spent, medians, strict=True)]
        if tokens:
            rates = f"{tokens / spent[0]:.0f} tokens a second, and {tokens / spent[1]:.0f} with speculation"
            print(f"{task}: {rates}: {spent[0] / spent[1]:.2f}x", flush=True)


if __name__ == "__main__":
    main()
