# The geometry of state-spaces' Mamba 130M.
name: mamba-130m
vocab_size: 50280
hidden_size: 768
num_layers: 24
blocks:
  ssm: {kind: mamba, state_size: 16}
schedule:
  mixer:
    - {use: ssm}
norm: {eps: 1.0e-5}
head: {tied: true}
