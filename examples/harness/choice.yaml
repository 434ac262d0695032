task: everyday_choice
dataset_path: json
dataset_kwargs:
  data_files: {test: examples/harness/questions.jsonl}
test_split: test
output_type: multiple_choice
description: "Answer each question about the everyday world in a few words.\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
