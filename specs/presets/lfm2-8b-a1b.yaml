# The geometry of Liquid AI's LFM2 8B-A1B.
name: lfm2-8b-a1b
vocab_size: 65536
hidden_size: 2048
num_layers: 24
blocks:
  conv:    {kind: short_conv, conv_size: 3}
  attn:    {kind: attention, num_heads: 32, num_kv_heads: 8, rope: {theta: 1000000.0}, qk_norm: true}
  dense:   {kind: mlp, intermediate_size: 7168}
  experts: {kind: moe, intermediate_size: 1792, num_experts: 32, top_k: 4,
            scoring: sigmoid, selection_bias: true, renormalize: true}
schedule:
  mixer:
    - {use: conv}
    - {use: attn, layers: [2, 6, 10, 14, 18, 21]}
  ffn:
    - {use: experts}
    - {use: dense, stop: 2}
norm: {eps: 1.0e-5}
head: {tied: true}
