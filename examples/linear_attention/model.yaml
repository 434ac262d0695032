# Three layers of linear attention to each of softmax attention.
name: linear-hybrid
vocab_size: 4096
hidden_size: 128
num_layers: 4
blocks:
  linear: {kind: linear_attention, num_heads: 4}
  attn:   {kind: attention, num_heads: 4, rope: true}
  dense:  {kind: mlp, intermediate_size: 384}
schedule:
  mixer:
    - {pattern: [linear, linear, linear, attn]}
  ffn:
    - {use: dense}
