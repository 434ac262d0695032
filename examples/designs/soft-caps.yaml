# Soft caps on the attention scores and on the logits, as in Gemma 2.
name: soft-caps
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  attn:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, score_cap: 50}
  dense: {kind: mlp, intermediate_size: 4576}
schedule:
  mixer: [{use: attn}]
  ffn:   [{use: dense}]
head: {tied: true, logit_softcap: 30}
