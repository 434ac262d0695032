# A Jamba for CPU benchmarks.
name: jamba-320m
vocab_size: 65536
hidden_size: 512
num_layers: 16
blocks:
  ssm:     {kind: mamba, state_size: 16, inner_norms: true}
  attn:    {kind: attention, num_heads: 8, num_kv_heads: 2}
  dense:   {kind: mlp, intermediate_size: 2048}
  experts: {kind: moe, intermediate_size: 2048, num_experts: 8, top_k: 2}
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, period: 8, offset: 4}
  ffn:
    - {use: dense}
    - {use: experts, period: 2, offset: 1}
