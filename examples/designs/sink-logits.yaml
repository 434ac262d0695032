# Short windows alternate with full attention, and a learned logit lets each head attend to nothing, as in gpt-oss.
name: sink-logits
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  local:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, sink_logits: true, window: 128}
  global: {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, sink_logits: true}
  dense:  {kind: mlp, intermediate_size: 4576}
schedule:
  mixer: [{pattern: [local, global]}]
  ffn:   [{use: dense}]
head: {tied: true}
