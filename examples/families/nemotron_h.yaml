# A small Nemotron-H: each layer is Mamba-2, attention without positions, or a squared-ReLU MLP.
name: nemotron-h-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 28
blocks:
  ssm:   {kind: mamba2, num_heads: 32, head_dim: 64, num_groups: 8, state_size: 128}
  attn:  {kind: attention, num_heads: 8, num_kv_heads: 2}
  dense: {kind: mlp, intermediate_size: 4608, activation: relu2, gated: false}
schedule:
  mixer:
    - {use: ssm, layers: [0, 2, 4, 6, 9, 11, 13, 15, 17, 20, 22, 24, 26]}
    - {use: attn, layers: [7, 18]}
  ffn:
    - {use: dense, layers: [1, 3, 5, 8, 10, 12, 14, 16, 19, 21, 23, 25, 27]}
norm: {eps: 1.0e-5}
