# A small Kimi-Linear: three layers of Kimi Delta Attention to one of latent attention without positions.
name: kimi-linear-300m
vocab_size: 32000
hidden_size: 768
num_layers: 12
blocks:
  kda:     {kind: kda, num_heads: 6, head_dim: 128}
  attn:    {kind: mla, num_heads: 8, kv_rank: 256, head_dim: 64, rope_dim: 32}
  dense:   {kind: mlp, intermediate_size: 2688}
  experts: {kind: moe, intermediate_size: 256, num_experts: 32, top_k: 4, shared_size: 256,
            scoring: sigmoid, selection_bias: true, renormalize: true, routed_scale: 2.446}
schedule:
  mixer:
    - {use: kda}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: experts}
    - {use: dense, stop: 1}
init_std: 0.005  # larger random weights amplify 16-bit rounding so much that no two implementations agree
