name: llama-1b
vocab_size: 50000
hidden_size: 1920
num_layers: 18
blocks:
  attn:  {kind: attention, num_heads: 15, num_kv_heads: 5, rope: true}
  dense: {kind: mlp, intermediate_size: 6400}
schedule:
  mixer: [{use: attn}]
  ffn: [{use: dense}]
