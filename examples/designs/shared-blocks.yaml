# Mamba-2 layers, and after every sixth of them one of two transformer blocks that take turns, as in Zamba2.
# Zamba2 also gives those blocks the embedding as a second input, and an adapter for each use. This design does not.
name: shared-blocks
vocab_size: 32000
hidden_size: 1024
num_layers: 42
blocks:
  ssm:   {kind: mamba2, num_heads: 32, head_dim: 64, state_size: 64}
  attn:  {kind: attention, num_heads: 16, rope: true, weight_sets: 2}
  dense: {kind: mlp, intermediate_size: 4224, weight_sets: 2}
schedule:
  mixer: [{use: ssm}, {use: attn, period: 7, offset: 6}]
  ffn:   [{use: dense, period: 7, offset: 6}]
head: {tied: true}
