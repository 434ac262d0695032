# The lower half has windows and then one full layer, whose keys and values the upper half reads, as in YOCO.
name: shared-kv
vocab_size: 32000
hidden_size: 1024
num_layers: 16
blocks:
  local:  {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, window: 1k}
  global: {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true}
  reader: {kind: attention, num_heads: 16, num_kv_heads: 4, rope: true, kv_from: global}
  dense:  {kind: mlp, intermediate_size: 4672}
schedule:
  mixer: [{use: local}, {use: global, layers: [-9]}, {use: reader, start: -8}]
  ffn:   [{use: dense}]
head: {tied: true}
