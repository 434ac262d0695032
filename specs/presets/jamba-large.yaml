# The geometry of AI21's Jamba Large.
name: jamba-large
vocab_size: 65536
hidden_size: 8192
num_layers: 72
blocks:
  ssm:     {kind: mamba, state_size: 16, inner_norms: true}
  attn:    {kind: attention, num_heads: 64, num_kv_heads: 8}
  dense:   {kind: mlp, intermediate_size: 24576}
  experts: {kind: moe, intermediate_size: 24576, num_experts: 16, top_k: 2}
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, period: 8, offset: 4}
  ffn:
    - {use: dense}
    - {use: experts, period: 2, offset: 1}
