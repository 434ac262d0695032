# The geometry of Mistral AI's Mixtral 8x7B.
name: mixtral-8x7b
vocab_size: 32000
hidden_size: 4096
num_layers: 32
blocks:
  attn:    {kind: attention, num_heads: 32, num_kv_heads: 8, rope: {theta: 1000000.0}}
  experts: {kind: moe, intermediate_size: 14336, num_experts: 8, top_k: 2, renormalize: true}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
norm: {eps: 1.0e-5}
