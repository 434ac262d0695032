# A small Qwen3.5: three Gated DeltaNet layers to one of gated attention, with an MLP in every layer.
name: qwen3.5-300m
vocab_size: 32000
hidden_size: 1024
num_layers: 12
blocks:
  delta: {kind: gated_delta, num_heads: 16, head_dim: 128}
  attn:  {kind: attention, num_heads: 8, num_kv_heads: 2, head_dim: 256,
          rope: {theta: 10000000.0, fraction: 0.25}, qk_norm: true, qk_norm_zero_centered: true, output_gate: true}
  dense: {kind: mlp, intermediate_size: 4096}
schedule:
  mixer:
    - {use: delta}
    - {use: attn, period: 4, offset: 3}
  ffn:
    - {use: dense}
norm: {zero_centered: true}
head: {tied: true}
init_std: 0.005  # larger random weights amplify 16-bit rounding so much that no two implementations agree
