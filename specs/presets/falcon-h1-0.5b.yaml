# The geometry of TII's Falcon-H1 0.5B.
name: falcon-h1-0.5b
vocab_size: 32784
hidden_size: 1024
num_layers: 36
blocks:
  ssm:   {kind: mamba2, num_heads: 24, head_dim: 64, output_norm: none,
          input_scale: 1.25, output_scale: 0.23570226039551587,
          projection_scales: {gate: 0.3535533905932738, u: 0.25, b: 0.3535533905932738, c: 0.5,
                              step: 0.3535533905932738}}
  attn:  {kind: attention, num_heads: 8, num_kv_heads: 2, head_dim: 64, rope: {theta: 1.0e+11},
          scale: 0.04882812499999999, output_scale: 0.9375}
  dense: {kind: mlp, intermediate_size: 2048, activation_scale: 0.8838834764831844, output_scale: 0.5859375}
schedule:
  mixer:
    - {use: [ssm, attn]}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
embedding_scale: 5.656854249492381
head: {logit_divisor: 25.6}
