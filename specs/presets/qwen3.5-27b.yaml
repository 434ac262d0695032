# The geometry of the text model of Alibaba's Qwen3.5 27B.
name: qwen3.5-27b
vocab_size: 248320
hidden_size: 5120
num_layers: 64
blocks:
  delta: {kind: gated_delta, num_heads: 48, num_key_heads: 16, head_dim: 128}
  attn:  {kind: attention, num_heads: 24, num_kv_heads: 4, head_dim: 256,
          rope: {theta: 10000000.0, fraction: 0.25}, qk_norm: true, qk_norm_zero_centered: true, output_gate: true}
  dense: {kind: mlp, intermediate_size: 17408}
schedule:
  mixer:
    - {use: delta}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: dense}
norm: {zero_centered: true}
