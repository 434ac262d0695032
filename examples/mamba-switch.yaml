# Jamba's mixers under GPTSAN's feed-forward blocks: switch experts of limited capacity, then two ext layers.
#
# The attention layers read a prefix in both directions, and take a spout as their first key and value.
# The Mamba layers stay causal; what they learn of the later prefix and of the spout comes through attention.
#
#   blockloom inspect examples/mamba-switch.yaml
name: mamba-switch
vocab_size: 8192
hidden_size: 256
num_layers: 8
blocks:
  ssm:     {kind: mamba, inner_norms: true}
  attn:    {kind: attention, num_heads: 4, num_kv_heads: 2}
  experts: {kind: switch, intermediate_size: 512, num_experts: 8, expert_capacity: 128, balance_loss_weight: 0.01}
  ext:     {kind: ext, intermediate_size: 768}
schedule:
  mixer:
    - {pattern: [attn, ssm, ssm]}
  ffn:
    - {use: experts}
    - {use: ext, start: 6}   # a second table of positions is added before layer 6
norm: {type: layer, placement: post_branch, eps: 1e-5, final: false}
learned_positions: 1024
prefix_lm: true
spout: {size: 64, depth: 4}
head: {tied: true, projection: silu}
