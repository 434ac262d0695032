# A small Bamba: Mamba-2 with two layers of half-rotary attention.
name: bamba-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 14
blocks:
  ssm:   {kind: mamba2, num_heads: 32, state_size: 128}
  attn:  {kind: attention, num_heads: 8, num_kv_heads: 2, rope: {fraction: 0.5}}
  dense: {kind: mlp, intermediate_size: 3584}
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, layers: [4, 9]}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
