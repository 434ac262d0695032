# The geometry of OpenAI's smallest GPT-2.
name: gpt2
vocab_size: 50257
hidden_size: 768
num_layers: 12
blocks:
  attn:  {kind: attention, num_heads: 12, bias: true}
  dense: {kind: mlp, intermediate_size: 3072, activation: gelu_tanh, gated: false, bias: true}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
learned_positions: 1024
norm: {type: layer, eps: 1.0e-5}
head: {tied: true}
