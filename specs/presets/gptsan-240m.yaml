# A GPTSAN with ext layers, for CPU benchmarks.
name: gptsan-240m
vocab_size: 36000
hidden_size: 512
num_layers: 8
blocks:
  attn:    {kind: attention, num_heads: 8}
  experts: {kind: switch, intermediate_size: 2048, num_experts: 16, expert_capacity: 128}
  ext:     {kind: ext, intermediate_size: 2048}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
    - {use: ext, start: 6}
norm: {type: layer, placement: post_branch, eps: 1.0e-5, final: false}
learned_positions: 1280
prefix_lm: true
spout: {size: 128}
head: {tied: true, projection: silu, logit_bias: true}
