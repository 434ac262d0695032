name: hybrid-150m
vocab_size: 32000
hidden_size: 704
num_layers: 9
blocks:
  ssm:     {kind: mamba, inner_norms: true}
  attn:    {kind: attention, num_heads: 11, num_kv_heads: 1}
  dense:   {kind: mlp, intermediate_size: 1888}
  experts: {kind: moe, intermediate_size: 1888, num_experts: 5, top_k: 2}
schedule:
  mixer: [{use: ssm}, {use: attn, period: 3, offset: 2}]
  ffn: [{use: dense}, {use: experts, period: 3, offset: 0}]
