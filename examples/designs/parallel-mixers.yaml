# Mamba-2 and attention side by side in every layer, each with its own scale, as in Falcon-H1.
name: parallel-mixers
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  ssm:   {kind: mamba2, num_heads: 16, head_dim: 64, output_scale: 0.25}
  attn:  {kind: attention, num_heads: 8, num_kv_heads: 2, head_dim: 64, rope: true, output_scale: 0.9}
  dense: {kind: mlp, intermediate_size: 3904}
schedule:
  mixer: [{use: [ssm, attn]}]
  ffn:   [{use: dense}]
head: {tied: true}
