# Sixteen layers that run twice. Each of the 32 layers has its own keys and values.
name: looped
vocab_size: 32000
hidden_size: 1024
num_layers: 32
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, weight_sets: 16}
  dense: {kind: mlp, intermediate_size: 4576, weight_sets: 16}
schedule:
  mixer: [{use: attn}]
  ffn:   [{use: dense}]
head: {tied: true}
