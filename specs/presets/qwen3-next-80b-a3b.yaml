# The geometry of Alibaba's Qwen3-Next 80B-A3B.
name: qwen3-next-80b-a3b
vocab_size: 151936
hidden_size: 2048
num_layers: 48
blocks:
  delta:   {kind: gated_delta, num_heads: 32, num_key_heads: 16, head_dim: 128}
  attn:    {kind: attention, num_heads: 16, num_kv_heads: 2, head_dim: 256,
            rope: {theta: 10000000.0, fraction: 0.25}, qk_norm: true, qk_norm_zero_centered: true, output_gate: true}
  experts: {kind: moe, intermediate_size: 512, num_experts: 512, top_k: 10, renormalize: true,
            shared_size: 512, shared_gate: true}
schedule:
  mixer:
    - {use: delta}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: experts}
norm: {zero_centered: true}
