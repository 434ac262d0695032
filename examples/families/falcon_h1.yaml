# A small Falcon-H1: Mamba-2 and attention read the same input in every layer, each with its own scale.
name: falcon-h1-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 20
blocks:
  ssm:   {kind: mamba2, num_heads: 24, head_dim: 64, output_scale: 0.25}
  attn:  {kind: attention, num_heads: 8, num_kv_heads: 2, head_dim: 64, rope: true, output_scale: 0.9375}
  dense: {kind: mlp, intermediate_size: 1792}
schedule:
  mixer:
    - {use: [ssm, attn]}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
