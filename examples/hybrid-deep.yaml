# hybrid.yaml made deeper, with windowed attention and more experts. Whatever is not written here comes from that file.
#
#   blockloom inspect examples/hybrid.yaml examples/hybrid-deep.yaml
extends: hybrid.yaml
name: hybrid-deep
num_layers: 12

blocks:                               # mappings merge
  attn:    {window: 256}
  experts: {num_experts: 8}
schedule.mixer.1.layers: [3, 7, 11]   # a dotted key replaces one value, even inside a list
