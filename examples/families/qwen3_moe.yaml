# A small Qwen3-MoE: eight of many narrow experts in every layer.
name: qwen3-moe-300m
vocab_size: 32000
hidden_size: 512
num_layers: 13
blocks:
  attn:    {kind: attention, num_heads: 8, num_kv_heads: 1, head_dim: 128, rope: {theta: 1000000.0}, qk_norm: true}
  experts: {kind: moe, intermediate_size: 192, num_experts: 64, top_k: 8, renormalize: true}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
