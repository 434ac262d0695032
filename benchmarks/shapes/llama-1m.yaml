name: llama-1m
vocab_size: 3000
hidden_size: 96
num_layers: 4
blocks:
  attn:  {kind: attention, num_heads: 3, num_kv_heads: 1, rope: true}
  dense: {kind: mlp, intermediate_size: 264}
schedule:
  mixer: [{use: attn}]
  ffn: [{use: dense}]
