# The geometry of Google's Gemma 3 1B.
name: gemma-3-1b
vocab_size: 262144
hidden_size: 1152
num_layers: 26
blocks:
  local: {kind: attention, num_heads: 4, num_kv_heads: 1, head_dim: 256, qk_norm: true, qk_norm_zero_centered: true,
          rope: true, window: 512}
  attn:  {kind: attention, num_heads: 4, num_kv_heads: 1, head_dim: 256, qk_norm: true, qk_norm_zero_centered: true,
          rope: {theta: 1000000.0}}
  dense: {kind: mlp, intermediate_size: 6912, activation: gelu_tanh}
schedule:
  mixer:
    - {use: local}
    - {use: attn, period: 6, offset: 5}
  ffn:
    - {use: dense}
norm: {placement: sandwich, zero_centered: true}
head: {tied: true}
embedding_scale: 33.94112549695428  # the root of hidden_size
