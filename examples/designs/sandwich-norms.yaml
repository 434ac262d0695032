# Norms before and after every block, and on queries and keys, as in Gemma 3.
name: sandwich-norms
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, qk_norm: true}
  dense: {kind: mlp, intermediate_size: 4576}
schedule:
  mixer: [{use: attn}]
  ffn:   [{use: dense}]
norm: {placement: sandwich}
head: {tied: true}
