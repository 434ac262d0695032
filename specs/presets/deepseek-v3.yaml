# The geometry of DeepSeek's V3 and V3.1.
name: deepseek-v3
vocab_size: 129280
hidden_size: 7168
num_layers: 61
blocks:
  attn:    {kind: mla, num_heads: 128, kv_rank: 512, q_rank: 1536, head_dim: 128, rope_dim: 64,
            scale: 0.1352337788608801,
            rope: {interleaved: true,
                   scaling: {type: yarn, factor: 40.0, original_length: 4096, attention_factor: 1.0}}}
  dense:   {kind: mlp, intermediate_size: 18432}
  experts: {kind: moe, intermediate_size: 2048, num_experts: 256, top_k: 8, shared_size: 2048,
            scoring: sigmoid, selection_bias: true, renormalize: true, routed_scale: 2.5,
            expert_groups: 8, top_groups: 4}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: experts}
    - {use: dense, stop: 3}
