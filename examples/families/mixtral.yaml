# A small Mixtral: two of eight experts in every layer.
name: mixtral-300m
vocab_size: 32000
hidden_size: 512
num_layers: 12
blocks:
  attn:    {kind: attention, num_heads: 8, num_kv_heads: 2, rope: {theta: 1000000.0}}
  experts: {kind: moe, intermediate_size: 1792, num_experts: 8, top_k: 2, renormalize: true}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
norm: {eps: 1.0e-5}
