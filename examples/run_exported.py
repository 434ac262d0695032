"""Generate greedily from a file that `blockloom export` wrote, with torch alone.

python examples/run_exported.py model.pt2 1,2,3 4,5 --max-new-tokens 16
"""

import argparse
import json

import torch
from torch import Tensor
from torch.export.pt2_archive._package import load_pt2


class Exported:
    def __init__(self, path: str) -> None:
        archive = load_pt2(path)
        self.about = json.loads(archive.extra_files.get("blockloom.json", "{}"))
        if (self.about.get("format"), self.about.get("version")) != ("blockloom-export", 1):
            raise ValueError(f"{path} is not a Blockloom export of version 1")
        self.weights = archive.exported_programs.pop("weights").module()()
        # Every tensor is an argument, so the bare graphs run as they are, without a check of each on every call.
        self.programs = {name: p.graph_module for name, p in archive.exported_programs.items()} | archive.aoti_runners

    @torch.inference_mode()
    def generate(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        prefix_lengths: list[int] | None = None,
        spout: list[list[float]] | None = None,
    ) -> list[list[int]]:
        """Each prompt's new tokens, up to and with its end token."""
        about, longest = self.about, max(map(len, prompts))
        rows, width, ends = about["batch_size"], about["prefill_chunk"], about["generation"]["eos_token_id"]
        takes_prefix = any(argument["name"] == "prefix" for argument in about["inputs"]["prefill"])
        if len(prompts) > rows or not all(prompts):
            raise ValueError(f"give up to {rows} prompts, none of them empty")
        if longest + max_new_tokens + (spout is not None) > about["max_length"]:
            raise ValueError(f"a row holds at most {about['max_length']} tokens")
        if max(prefix_lengths or [0]) > width * takes_prefix:
            raise ValueError(f"this file takes a prefix of at most {width * takes_prefix} tokens")
        if spout is not None and "pour" not in self.programs:
            raise ValueError("this model takes no spout")

        def padded(values: list, columns: int, dtype: torch.dtype = torch.int64) -> Tensor:
            """[rows, columns], with zeros after each row's values and in the rows that are left over."""
            filled = [row + [0] * (columns - len(row)) for row in values + [[]] * (rows - len(values))]
            return torch.tensor(filled, dtype=dtype, device=about["device"])

        state = [
            torch.zeros(s["shape"], dtype=getattr(torch, s["dtype"]), device=about["device"]) for s in about["state"]
        ]
        if spout is not None:
            state = self.programs["pour"](padded(spout, len(spout[0]), torch.float32), *state, *self.weights)

        logits = torch.zeros((), device=about["device"])
        for start in range(0, longest, width):
            chunk = [prompt[start : start + width] for prompt in prompts]
            counts = padded([[len(row)] for row in chunk], 1).view(-1)
            prefix = [padded([[1] * (n - start) for n in prefix_lengths or []], width, torch.bool)] * takes_prefix
            last, *state = self.programs["prefill"](padded(chunk, width), counts, *prefix, *state, *self.weights)
            logits = torch.where(counts[:, None] > 0, last, logits)  # a short row keeps those of its own last chunk

        new: list[list[int]] = [[] for _ in prompts]
        running = [max_new_tokens > 0] * len(prompts)
        while any(running):
            tokens = logits.argmax(-1, keepdim=True)
            for row, (token,) in enumerate(tokens[: len(prompts)].tolist()):
                if running[row]:
                    new[row].append(token)
                    running[row] = token not in ends and len(new[row]) < max_new_tokens
            if any(running):
                counts = padded([[flag] for flag in running], 1).view(-1)
                logits, *state = self.programs["decode"](tokens, counts, *state, *self.weights)
        return new


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate greedily from an exported model; prints JSON.")
    parser.add_argument("path")
    parser.add_argument("prompts", nargs="+", help="token ids, such as 1,2,3")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    parser.add_argument("--prefix-lengths", type=int, nargs="+", help="the first tokens of each prompt that are prefix")
    parser.add_argument("--spout", type=json.loads, help="a JSON list with one vector for each prompt")
    given = parser.parse_args()
    prompts = [[int(token) for token in prompt.split(",")] for prompt in given.prompts]
    print(json.dumps(Exported(given.path).generate(prompts, given.max_new_tokens, given.prefix_lengths, given.spout)))


if __name__ == "__main__":
    main()
