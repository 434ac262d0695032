# GPT-2 at the width of its medium size, with fewer layers and more positions.
name: gpt2-300m
vocab_size: 50257
hidden_size: 1024
num_layers: 20
blocks:
  attn:  {kind: attention, num_heads: 16, bias: true}
  dense: {kind: mlp, intermediate_size: 4096, activation: gelu_tanh, gated: false, bias: true}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
learned_positions: 4096
norm: {type: layer, eps: 1.0e-5}
head: {tied: true}
