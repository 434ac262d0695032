# The geometry of Mistral AI's Codestral Mamba.
name: mamba-codestral-7b
vocab_size: 32768
hidden_size: 4096
num_layers: 64
blocks:
  ssm: {kind: mamba2, num_heads: 128, num_groups: 8, state_size: 128}
schedule:
  mixer:
    - {use: ssm}
norm: {eps: 1.0e-5}
