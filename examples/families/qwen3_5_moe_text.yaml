# A small Qwen3.5-MoE. It computes what a Qwen3-Next can; the start of its name has it saved as Qwen3.5-MoE.
name: qwen3.5-moe-300m
vocab_size: 32000
hidden_size: 512
num_layers: 12
blocks:
  delta:   {kind: gated_delta, num_heads: 8, num_key_heads: 4, head_dim: 128}
  attn:    {kind: attention, num_heads: 4, num_kv_heads: 1, head_dim: 256,
            rope: {theta: 10000000.0, fraction: 0.25}, qk_norm: true, qk_norm_zero_centered: true, output_gate: true}
  experts: {kind: moe, intermediate_size: 256, num_experts: 50, top_k: 4, renormalize: true,
            shared_size: 256, shared_gate: true}
schedule:
  mixer:
    - {use: delta}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: experts}
norm: {zero_centered: true}
init_std: 0.005  # larger random weights amplify 16-bit rounding so much that no two implementations agree
