name: hybrid-580m
vocab_size: 48000
hidden_size: 640
num_layers: 12
blocks:
  ssm:     {kind: mamba, inner_norms: true}
  attn:    {kind: attention, num_heads: 10, num_kv_heads: 2}
  dense:   {kind: mlp, intermediate_size: 1184}
  experts: {kind: moe, intermediate_size: 1184, num_experts: 18, top_k: 4}
schedule:
  mixer: [{use: ssm}, {use: attn, period: 4, offset: 2}]
  ffn: [{use: dense}, {use: experts, period: 1, offset: 0}]
