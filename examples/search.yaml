# Which mix of Mamba and attention recalls best, for its cache and its speed?
#   blockloom search examples/search.yaml --output study --trials 40
version: 1
base:
  name: recall
  vocab_size: 32
  hidden_size: 64
  num_layers: 2
  init_std: 0.1
  blocks:
    ssm:   {kind: mamba}
    attn:  {kind: attention, num_heads: 2, rope: true}
    dense: {kind: mlp, intermediate_size: 64}
  schedule:
    mixer:
      - {use: ssm}
      - {use: attn, period: 2, offset: 1}
    ffn:
      - {use: dense}

vary:
  num_layers: {min: 2, max: 4}
  hidden_size: [32, 64]
  blocks.ssm.state_size: [4, 16]
  blocks.attn.num_kv_heads: [1, 2]
  # Period 1 is pure attention. An offset past the last layer is pure Mamba.
  schedule.mixer.1.period: {min: 1, max: 5}
  schedule.mixer.1.offset: {min: 0, max: 4}
  schedule.ffn.0.use: [dense, null]

objectives: [accuracy, cache_bytes, decode_speed]
constraints:
  parameters: {max: 150k}
workload: {context: 4096, dtype: bfloat16}

task: {data: mqar, length: 20, pairs: 6}
training: {steps: 600, batch_size: 32}
learning_rates: [0.0025, 0.008, 0.025]  # attention learns this task at the lowest, and Mamba at the highest
