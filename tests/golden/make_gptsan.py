"""Write `gptsan/`: a small random GPTSAN, and what transformers computes with it.

Run with transformers 4.40.2, the last release that maintains the model: `python tests/golden/make_gptsan.py`.
"""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "gptsan"
CAPACITY, NEW_TOKENS = 4, 8


def random_model():
    config = transformers.GPTSanJapaneseConfig(
        vocab_size=53,
        max_position_embeddings=29,
        d_model=20,
        d_ff=14,
        d_ext=22,
        d_spout=6,
        num_switch_layers=2,
        num_ext_layers=2,
        num_heads=5,
        num_experts=3,
        expert_capacity=CAPACITY,
        router_bias=True,
        separator_token_id=51,
        pad_token_id=50,
        eos_token_id=52,
    )
    model = transformers.GPTSanJapaneseForConditionalGeneration(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 2 and name != "final_logits_bias":
            tensor.normal_(std=0.5 if "embed" in name or "lm_head" in name else 1.5 * tensor.shape[1] ** -0.5)
        else:
            tensor.normal_(mean=float(name.endswith("norm.weight")), std=0.3)
    return model


def make_cases():
    short, long = torch.randint(50, (2, CAPACITY)), torch.randint(50, (2, 17))  # 17 tokens overfill 3 experts of 4
    return {
        "plain": {"input_ids": short},
        "over_capacity": {"input_ids": long},
        "prefix": {"input_ids": long[:, :9], "token_type_ids": (torch.arange(9) < torch.tensor([[7], [2]])).long()},
        "spout": {"input_ids": long[:, :7], "spout": 2 * torch.randn(2, 6)},
        "head_mask": {"input_ids": long[:, :7], "head_mask": (torch.rand(4, 5) > 0.4).float()},
    }


def logits(model, head_mask=None, **inputs):
    # 4.40.2 hands every layer the masks of all layers, and fails. Each gets its own row here.
    hooks = [
        block.register_forward_pre_hook(lambda _, a, kw, row=row: (a, kw | {"head_mask": row}), with_kwargs=True)
        for block, row in zip(model.model.blocks, () if head_mask is None else head_mask, strict=False)
    ]
    result = model(**inputs).logits
    for hook in hooks:
        hook.remove()
    return result


@torch.no_grad()
def main():
    assert transformers.__version__ == "4.40.2", transformers.__version__
    torch.manual_seed(0)
    model, golden = random_model(), {}
    model.save_pretrained(FOLDER)
    model.generation_config.eos_token_id = None
    for case, inputs in make_cases().items():
        mask = torch.ones_like(inputs["input_ids"])
        results = {"logits": logits(model, attention_mask=mask, **inputs)}
        if "head_mask" not in inputs:
            results["tokens"] = model.generate(**inputs, attention_mask=mask, max_new_tokens=NEW_TOKENS)
        golden |= {f"{case}.{name}": tensor.clone().contiguous() for name, tensor in (inputs | results).items()}
    save_file(golden, FOLDER / "cases.safetensors")


if __name__ == "__main__":
    main()
