# The geometry of IBM's Granite 4.0 H Tiny.
name: granite-4-h-tiny
vocab_size: 100352
hidden_size: 1536
num_layers: 40
blocks:
  ssm:     {kind: mamba2, num_heads: 48, state_size: 128}
  attn:    {kind: attention, num_heads: 12, num_kv_heads: 4, scale: 0.0078125}
  experts: {kind: moe, intermediate_size: 512, num_experts: 64, top_k: 6, renormalize: true, shared_size: 1024}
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
