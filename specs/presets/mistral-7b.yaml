# The geometry of Mistral AI's Mistral 7B v0.1.
name: mistral-7b
vocab_size: 32000
hidden_size: 4096
num_layers: 32
blocks:
  attn:  {kind: attention, num_heads: 32, num_kv_heads: 8, rope: true, window: 4096}
  dense: {kind: mlp, intermediate_size: 14336}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
