# A small Gemma 3: norms on both sides of each block, and a window in five layers of six.
name: gemma3-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 18
blocks:
  local: {kind: attention, num_heads: 4, num_kv_heads: 1, head_dim: 256, qk_norm: true, qk_norm_zero_centered: true,
          rope: true, window: 512}
  attn:  {kind: attention, num_heads: 4, num_kv_heads: 1, head_dim: 256, qk_norm: true, qk_norm_zero_centered: true,
          rope: {theta: 1000000.0}}
  dense: {kind: mlp, intermediate_size: 3968, activation: gelu_tanh}
schedule:
  mixer:
    - {use: local}
    - {use: attn, period: 6, offset: 5}
  ffn:
    - {use: dense}
norm: {placement: sandwich, zero_centered: true}
head: {tied: true}
embedding_scale: 32.0  # the root of hidden_size
