# The geometry of Mistral AI's Ministral 8B.
name: ministral-8b
vocab_size: 131072
hidden_size: 4096
num_layers: 36
blocks:
  attn:  {kind: attention, num_heads: 32, num_kv_heads: 8, rope: {theta: 100000000.0}}
  local: {kind: attention, num_heads: 32, num_kv_heads: 8, rope: {theta: 100000000.0}, window: 32768}
  dense: {kind: mlp, intermediate_size: 12288}
schedule:
  mixer:
    - {use: local}
    - {use: attn, period: 4}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
