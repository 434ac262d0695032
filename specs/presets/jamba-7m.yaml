# One Jamba period, small enough to train on a CPU.
name: jamba-7m
vocab_size: 4096
hidden_size: 128
num_layers: 8
blocks:
  ssm:     {kind: mamba, state_size: 16, inner_norms: true}
  attn:    {kind: attention, num_heads: 4, num_kv_heads: 2}
  dense:   {kind: mlp, intermediate_size: 384}
  experts: {kind: moe, intermediate_size: 384, num_experts: 8, top_k: 2}
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, period: 8, offset: 4}
  ffn:
    - {use: dense}
    - {use: experts, period: 2, offset: 1}
