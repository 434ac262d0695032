# A plain transformer, as in Llama, to compare the other designs with.
name: transformer
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true}
  dense: {kind: mlp, intermediate_size: 4576}
schedule:
  mixer: [{use: attn}]
  ffn:   [{use: dense}]
head: {tied: true}
