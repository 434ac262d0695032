# A small GraniteMoeHybrid: nine Mamba-2 layers to one of attention, with routed and shared experts.
name: granitemoehybrid-300m
vocab_size: 32000
hidden_size: 512
num_layers: 20
blocks:
  ssm:     {kind: mamba2, num_heads: 16, state_size: 128}
  attn:    {kind: attention, num_heads: 4, num_kv_heads: 2, scale: 0.0078125}
  experts: {kind: moe, intermediate_size: 192, num_experts: 40, top_k: 6, renormalize: true, shared_size: 384}
schedule:
  mixer:
    - {use: ssm}
    - {use: attn, period: 10, offset: 5}
  ffn:
    - {use: experts}
norm: {eps: 1.0e-5}
head: {tied: true, logit_divisor: 6.0}
embedding_scale: 12.0
residual_scale: 0.22
