# The geometry of Liquid AI's LFM2 350M.
name: lfm2-350m
vocab_size: 65536
hidden_size: 1024
num_layers: 16
blocks:
  conv:  {kind: short_conv, conv_size: 3}
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 8, rope: {theta: 1000000.0}, qk_norm: true}
  dense: {kind: mlp, intermediate_size: 4608}
schedule:
  mixer:
    - {use: conv}
    - {use: attn, layers: [2, 5, 8, 10, 12, 14]}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
head: {tied: true}
