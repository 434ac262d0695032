# The geometry of the text model of Alibaba's Qwen3.5 35B-A3B.
name: qwen3.5-35b-a3b
vocab_size: 248320
hidden_size: 2048
num_layers: 40
blocks:
  delta:   {kind: gated_delta, num_heads: 32, num_key_heads: 16, head_dim: 128}
  attn:    {kind: attention, num_heads: 16, num_kv_heads: 2, head_dim: 256,
            rope: {theta: 10000000.0, fraction: 0.25}, qk_norm: true, qk_norm_zero_centered: true, output_gate: true}
  experts: {kind: moe, intermediate_size: 512, num_experts: 256, top_k: 8, renormalize: true,
            shared_size: 512, shared_gate: true}
schedule:
  mixer:
    - {use: delta}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: experts}
norm: {zero_centered: true}
