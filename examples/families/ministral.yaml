# A small Ministral: one layer in four sees the whole sequence, and the others a window.
name: ministral-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 20
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true}
  local: {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, window: 1024}
  dense: {kind: mlp, intermediate_size: 3520}
schedule:
  mixer:
    - {use: local}
    - {use: attn, period: 4}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
head: {tied: true}
