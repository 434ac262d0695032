# The geometry of NVIDIA's Nemotron 3 Nano 30B-A3B. Each layer is a single block.
name: nemotron-3-nano
vocab_size: 131072
hidden_size: 2688
num_layers: 52
blocks:
  ssm:     {kind: mamba2, num_heads: 64, head_dim: 64, num_groups: 8, state_size: 128}
  attn:    {kind: attention, num_heads: 32, num_kv_heads: 2, head_dim: 128}
  experts: {kind: moe, intermediate_size: 1856, num_experts: 128, top_k: 6, renormalize: true, shared_size: 3712,
            activation: relu2, gated: false, scoring: sigmoid, selection_bias: true, routed_scale: 2.5}
schedule:
  mixer:
    - {use: ssm, layers: [0, 2, 4, 7, 9, 11, 14, 16, 18, 21, 23, 25, 28, 30, 32, 35, 37, 39, 41, 44, 46, 48, 50]}
    - {use: attn, layers: [5, 12, 19, 26, 33, 42]}
  ffn:
    - {use: experts, layers: [1, 3, 6, 8, 10, 13, 15, 17, 20, 22, 24, 27, 29, 31, 34, 36, 38, 40, 43, 45, 47, 49, 51]}
norm: {eps: 1.0e-5}
