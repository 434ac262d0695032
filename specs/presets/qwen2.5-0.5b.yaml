# The geometry of Alibaba's Qwen2.5 0.5B.
name: qwen2.5-0.5b
vocab_size: 151936
hidden_size: 896
num_layers: 24
blocks:
  attn:  {kind: attention, num_heads: 14, num_kv_heads: 2, rope: {theta: 1000000.0}, bias: true, out_bias: false}
  dense: {kind: mlp, intermediate_size: 4864}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
head: {tied: true}
