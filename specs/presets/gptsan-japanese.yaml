# The geometry of Tanrei/GPTSAN-japanese.
name: gptsan-japanese
vocab_size: 36000
hidden_size: 1024
num_layers: 10
blocks:
  attn:    {kind: attention, num_heads: 16}
  experts: {kind: switch, intermediate_size: 8192, num_experts: 16, expert_capacity: 128}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
norm: {type: layer, placement: post_branch, eps: 1.0e-5, final: false}
learned_positions: 1280
prefix_lm: true
spout: {size: 128}
head: {tied: true, projection: silu, logit_bias: true}
