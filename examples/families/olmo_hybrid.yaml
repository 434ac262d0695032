# A small OLMo-Hybrid: the Gated DeltaNet layers have norms before their blocks, and the attention layers after.
name: olmo-hybrid-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  delta:      {kind: gated_delta, num_heads: 8, head_dim: 96, value_dim: 192, negative_eigenvalues: true,
               output_norm_eps: 1.0e-5}
  attn:       {kind: attention, num_heads: 8, qk_norm: true, qk_norm_across_heads: true,
               norm_placement: post_branch}
  dense:      {kind: mlp, intermediate_size: 2944}
  dense_post: {kind: mlp, intermediate_size: 2944, norm_placement: post_branch}
schedule:
  mixer:
    - {use: delta}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: dense}
    - {use: dense_post, period: 4, offset: 3}
init_std: 0.005  # larger random weights amplify 16-bit rounding so much that no two implementations agree
