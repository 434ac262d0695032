# The geometry of Ai2's OLMo-Hybrid 7B.
name: olmo-hybrid-7b
vocab_size: 100352
hidden_size: 3840
num_layers: 32
blocks:
  delta:      {kind: gated_delta, num_heads: 30, head_dim: 96, value_dim: 192, negative_eigenvalues: true,
               output_norm_eps: 1.0e-5}
  attn:       {kind: attention, num_heads: 30, qk_norm: true, qk_norm_across_heads: true,
               norm_placement: post_branch}
  dense:      {kind: mlp, intermediate_size: 11008}
  dense_post: {kind: mlp, intermediate_size: 11008, norm_placement: post_branch}
schedule:
  mixer:
    - {use: delta}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: dense}
    - {use: dense_post, period: 4, offset: 3}
