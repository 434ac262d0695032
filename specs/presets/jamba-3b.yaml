# A dense Jamba with multi-query attention.
name: jamba-3b
vocab_size: 65536
hidden_size: 2560
num_layers: 28
blocks:
  ssm:   {kind: mamba, state_size: 16, inner_norms: true}
  attn:  {kind: attention, num_heads: 20, num_kv_heads: 1}
  dense: {kind: mlp, intermediate_size: 8192}
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, period: 14, offset: 7}
  ffn:
    - {use: dense}
head: {tied: true}
