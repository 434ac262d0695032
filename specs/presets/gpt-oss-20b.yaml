# The geometry of OpenAI's gpt-oss-20b.
name: gpt-oss-20b
vocab_size: 201088
hidden_size: 2880
num_layers: 24
blocks:
  local:   {kind: attention, num_heads: 64, num_kv_heads: 8, head_dim: 64, bias: true, sink_logits: true,
            rope: {theta: 150000.0,
                   scaling: {type: yarn, factor: 32.0, original_length: 4096, truncate: false}}, window: 128}
  attn:    {kind: attention, num_heads: 64, num_kv_heads: 8, head_dim: 64, bias: true, sink_logits: true,
            rope: {theta: 150000.0,
                   scaling: {type: yarn, factor: 32.0, original_length: 4096, truncate: false}}}
  experts: {kind: moe, intermediate_size: 2880, num_experts: 32, top_k: 4, renormalize: true, router_bias: true,
            bias: true, activation: quick_gelu, limit: 7.0, up_offset: 1.0}
schedule:
  mixer:
    - {pattern: [local, attn]}
  ffn:
    - {use: experts}
norm: {eps: 1.0e-5}
