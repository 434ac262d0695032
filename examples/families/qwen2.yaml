# A small Qwen2: biases on the queries, keys and values.
name: qwen2-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 20
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: {theta: 1000000.0}, bias: true, out_bias: false}
  dense: {kind: mlp, intermediate_size: 3520}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
head: {tied: true}
