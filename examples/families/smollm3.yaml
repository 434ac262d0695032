# A small SmolLM3: every fourth layer has no rotary positions.
name: smollm3-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 20
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true}
  nope:  {kind: attention, num_heads: 16, num_kv_heads: 4}
  dense: {kind: mlp, intermediate_size: 3520}
schedule:
  mixer:
    - {use: attn}
    - {use: nope, period: 4, offset: 3}
  ffn:
    - {use: dense}
head: {tied: true}
