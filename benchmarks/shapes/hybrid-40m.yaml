name: hybrid-40m
vocab_size: 20000
hidden_size: 320
num_layers: 10
blocks:
  ssm:     {kind: mamba, inner_norms: true}
  attn:    {kind: attention, num_heads: 5, num_kv_heads: 1}
  dense:   {kind: mlp, intermediate_size: 864}
  experts: {kind: moe, intermediate_size: 864, num_experts: 4, top_k: 1}
schedule:
  mixer: [{use: ssm}, {use: attn, period: 5, offset: 2}]
  ffn: [{use: dense}, {use: experts, period: 2, offset: 0}]
