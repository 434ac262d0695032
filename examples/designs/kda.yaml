# Three layers of Kimi Delta Attention to one of latent attention without positions, as in Kimi-Linear.
name: kda
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  delta: {kind: kda, num_heads: 8, head_dim: 128}
  attn:  {kind: mla, num_heads: 8, kv_rank: 256, head_dim: 128, rope_dim: 32}
  dense: {kind: mlp, intermediate_size: 4016}
schedule:
  mixer: [{use: delta}, {use: attn, period: 4, offset: 3}]
  ffn:   [{use: dense}]
head: {tied: true}
