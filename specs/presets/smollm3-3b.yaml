# The geometry of Hugging Face's SmolLM3 3B.
name: smollm3-3b
vocab_size: 128256
hidden_size: 2048
num_layers: 36
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: {theta: 5000000.0}}
  nope:  {kind: attention, num_heads: 16, num_kv_heads: 4}
  dense: {kind: mlp, intermediate_size: 11008}
schedule:
  mixer:
    - {use: attn}
    - {use: nope, period: 4, offset: 3}
  ffn:
    - {use: dense}
head: {tied: true}
