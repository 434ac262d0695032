# A small DeepSeek-V3: latent attention, and experts that are chosen among the best groups.
name: deepseek-v3-300m
vocab_size: 32000
hidden_size: 768
num_layers: 12
blocks:
  attn:    {kind: mla, num_heads: 8, kv_rank: 256, q_rank: 384, head_dim: 128, rope_dim: 64, rope: {interleaved: true}}
  dense:   {kind: mlp, intermediate_size: 3072}
  experts: {kind: moe, intermediate_size: 256, num_experts: 32, top_k: 4, shared_size: 256,
            scoring: sigmoid, selection_bias: true, renormalize: true, routed_scale: 2.5,
            expert_groups: 4, top_groups: 2}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
    - {use: dense, stop: 1}
