# A small hybrid: Mamba carries most of the context, two attention layers look things up, and experts add capacity.
#
#   blockloom inspect examples/hybrid.yaml
#   blockloom bench examples/hybrid.yaml
name: hybrid
vocab_size: 8192
hidden_size: 320
num_layers: 9

# Blocks have names of your choosing. Each layer that uses one gets its own weights.
blocks:
  ssm:     {kind: mamba, state_size: 16}
  attn:    {kind: attention, num_heads: 5, num_kv_heads: 1, rope: true}
  dense:   {kind: mlp, intermediate_size: 896}
  experts: {kind: moe, intermediate_size: 640, num_experts: 6, top_k: 2, renormalize: true, balance_loss_weight: 0.01}

# A layer has a mixer, then a feed-forward block. A later rule wins.
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, layers: [3, 7]}
  ffn:
    - {use: dense}
    - {use: experts, period: 2, offset: 0, start: 2}   # layers 2, 4, 6 and 8
    - {use: null, layers: [0]}                         # the first layer is Mamba alone

head: {tied: true}
