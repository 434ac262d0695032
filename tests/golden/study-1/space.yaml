version: 1
base:
  vocab_size: 16
  hidden_size: 16
  num_layers: 2
  blocks: {ssm: {kind: mamba}, attn: {kind: attention, num_heads: 2}}
  schedule: {mixer: [{use: ssm}, {use: attn, period: 2, offset: 1}]}
vary:
  num_layers: {min: 1, max: 4}
  blocks.ssm.state_size: [2, 4]
objectives: [loss, cache_bytes]
constraints: {parameters: {max: 1M}}
task: {data: mqar, length: 25, pairs: 7}
training: {steps: 4, batch_size: 64}
learning_rates: [0.01]
