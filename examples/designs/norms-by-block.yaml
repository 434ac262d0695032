# Norms before Gated DeltaNet but after attention, whose query and key norms span all heads, as in OLMo-Hybrid.
name: norms-by-block
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  delta: {kind: gated_delta, num_heads: 8, head_dim: 64, value_dim: 128}
  attn:  {kind: attention, num_heads: 16, qk_norm: true, qk_norm_across_heads: true, norm_placement: post_branch}
  dense: {kind: mlp, intermediate_size: 4064}
schedule:
  mixer: [{use: delta}, {use: attn, period: 4, offset: 3}]
  ffn:   [{use: dense}]
head: {tied: true}
