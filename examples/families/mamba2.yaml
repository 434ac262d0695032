# A small Mamba-2: heads of 64 channels with 128 states each.
name: mamba2-300m
vocab_size: 50280
hidden_size: 1024
num_layers: 38
blocks:
  ssm: {kind: mamba2, num_heads: 32, state_size: 128}
schedule:
  mixer:
    - {use: ssm}
norm: {eps: 1.0e-5}
head: {tied: true}
