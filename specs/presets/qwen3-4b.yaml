# The geometry of Alibaba's Qwen3 4B, as released for a context of 262,144 tokens.
name: qwen3-4b
vocab_size: 151936
hidden_size: 2560
num_layers: 36
blocks:
  attn:  {kind: attention, num_heads: 32, num_kv_heads: 8, head_dim: 128, rope: {theta: 5000000.0}, qk_norm: true}
  dense: {kind: mlp, intermediate_size: 9728}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
head: {tied: true}
