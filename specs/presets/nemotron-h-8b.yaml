# The geometry of NVIDIA's Nemotron-H 8B. Each layer is a single block.
name: nemotron-h-8b
vocab_size: 131072
hidden_size: 4096
num_layers: 52
blocks:
  ssm:   {kind: mamba2, num_heads: 128, head_dim: 64, num_groups: 8, state_size: 128}
  attn:  {kind: attention, num_heads: 32, num_kv_heads: 8}
  dense: {kind: mlp, intermediate_size: 21504, activation: relu2, gated: false}
schedule:
  mixer:
    - {use: ssm, layers: [0, 2, 4, 6, 9, 11, 13, 15, 17, 20, 22, 24, 26, 28, 31, 33, 35, 37, 39, 42, 44, 46, 48, 50]}
    - {use: attn, layers: [7, 18, 29, 40]}
  ffn:
    - {use: dense, layers: [1, 3, 5, 8, 10, 12, 14, 16, 19, 21, 23, 25, 27, 30, 32, 34, 36, 38, 41, 43, 45, 47, 49, 51]}
norm: {eps: 1.0e-5}
