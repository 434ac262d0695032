# The geometry of IBM's Bamba 9B.
name: bamba-9b
vocab_size: 128256
hidden_size: 4096
num_layers: 32
blocks:
  ssm:   {kind: mamba2, num_heads: 128, state_size: 128}
  attn:  {kind: attention, num_heads: 32, num_kv_heads: 8, rope: {fraction: 0.5}}
  dense: {kind: mlp, intermediate_size: 14336}
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, layers: [9, 18, 27]}
  ffn:
    - {use: dense}
norm: {eps: 1.0e-5}
