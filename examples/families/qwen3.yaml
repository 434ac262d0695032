# A small Qwen3: norms on queries and keys, and heads that are wider than the stream.
name: qwen3-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 17
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 8, head_dim: 128, rope: {theta: 1000000.0}, qk_norm: true}
  dense: {kind: mlp, intermediate_size: 3072}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
head: {tied: true}
