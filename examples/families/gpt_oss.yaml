# A small gpt-oss: sink logits, a short window in every other layer, and experts with a clamped activation.
name: gpt-oss-300m
vocab_size: 32000
hidden_size: 768
num_layers: 12
blocks:
  local:   {kind: attention, num_heads: 16, num_kv_heads: 2, head_dim: 64, bias: true, sink_logits: true,
            rope: {theta: 150000.0}, window: 128}
  attn:    {kind: attention, num_heads: 16, num_kv_heads: 2, head_dim: 64, bias: true, sink_logits: true,
            rope: {theta: 150000.0}}
  experts: {kind: moe, intermediate_size: 512, num_experts: 16, top_k: 4, renormalize: true, router_bias: true,
            bias: true, activation: quick_gelu, limit: 7.0, up_offset: 1.0}
schedule:
  mixer:
    - {pattern: [local, attn]}
  ffn:
    - {use: experts}
norm: {eps: 1.0e-5}
