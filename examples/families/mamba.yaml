# A small Mamba: one selective scan in every layer.
name: mamba-300m
vocab_size: 50280
hidden_size: 1024
num_layers: 38
blocks:
  ssm: {kind: mamba, state_size: 16}
schedule:
  mixer:
    - {use: ssm}
norm: {eps: 1.0e-5}
head: {tied: true}
