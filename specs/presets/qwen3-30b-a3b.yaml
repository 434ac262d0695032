# The geometry of Alibaba's Qwen3 30B-A3B.
name: qwen3-30b-a3b
vocab_size: 151936
hidden_size: 2048
num_layers: 48
blocks:
  attn:    {kind: attention, num_heads: 32, num_kv_heads: 4, head_dim: 128, rope: {theta: 1000000.0}, qk_norm: true}
  experts: {kind: moe, intermediate_size: 768, num_experts: 128, top_k: 8, renormalize: true}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
