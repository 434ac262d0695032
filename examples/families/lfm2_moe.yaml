# A small LFM2-MoE: short convolutions and attention, with experts after two dense layers.
name: lfm2-moe-300m
vocab_size: 32000
hidden_size: 768
num_layers: 12
blocks:
  conv:    {kind: short_conv, conv_size: 3}
  attn:    {kind: attention, num_heads: 12, num_kv_heads: 4, rope: {theta: 1000000.0}, qk_norm: true}
  dense:   {kind: mlp, intermediate_size: 2688}
  experts: {kind: moe, intermediate_size: 320, num_experts: 32, top_k: 4,
            scoring: sigmoid, selection_bias: true, renormalize: true}
schedule:
  mixer:
    - {use: conv}
    - {use: attn, period: 4, offset: 2}
  ffn:
    - {use: experts}
    - {use: dense, stop: 2}
norm: {eps: 1.0e-5}
head: {tied: true}
