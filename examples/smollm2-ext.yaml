# SmolLM2-135M with two ext layers after its thirty:
#   blockloom grow HuggingFaceTB/SmolLM2-135M-Instruct smollm2-ext --spec examples/smollm2-ext.yaml
name: smollm2-ext
vocab_size: 49152
hidden_size: 576
num_layers: 32
blocks:
  attn:  {kind: attention, num_heads: 9, num_kv_heads: 3, rope: {theta: 100000.0}}
  dense: {kind: mlp, intermediate_size: 1536}
  ext:   {kind: ext, intermediate_size: 2304}
schedule:
  mixer:
    - {use: attn}
  ffn:
    - {use: dense}
    - {use: ext, start: 30}
norm: {eps: 1.0e-5}
head: {tied: true}
