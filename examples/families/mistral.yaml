# A small Mistral: grouped-query attention within a window.
name: mistral-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 17
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, window: 4096}
  dense: {kind: mlp, intermediate_size: 3584}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
