# The geometry of Moonshot AI's Kimi-Linear 48B-A3B.
name: kimi-linear-48b-a3b
vocab_size: 163840
hidden_size: 2304
num_layers: 27
blocks:
  kda:     {kind: kda, num_heads: 32, head_dim: 128}
  attn:    {kind: mla, num_heads: 32, kv_rank: 512, head_dim: 128, rope_dim: 64, latent_norm_eps: 1.0e-6}
  dense:   {kind: mlp, intermediate_size: 9216}
  experts: {kind: moe, intermediate_size: 1024, num_experts: 256, top_k: 8, shared_size: 1024,
            scoring: sigmoid, selection_bias: true, renormalize: true, routed_scale: 2.446}
schedule:
  mixer:
    - {use: kda}
    - {use: attn, period: 4, offset: 3}
    - {use: attn, layers: [-1]}
  ffn:
    - {use: experts}
    - {use: dense, stop: 1}
norm: {eps: 1.0e-5}
