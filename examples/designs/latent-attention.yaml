# Multi-head latent attention, as in DeepSeek-V3. Each layer caches 288 numbers a token for all 16 heads.
name: latent-attention
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  attn:  {kind: mla, num_heads: 16, kv_rank: 256, head_dim: 64, rope_dim: 32, rope: {interleaved: true}}
  dense: {kind: mlp, intermediate_size: 4320}
schedule:
  mixer: [{use: attn}]
  ffn:   [{use: dense}]
head: {tied: true}
