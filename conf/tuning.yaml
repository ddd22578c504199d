# @package _global_
# Defaults of the question-answer datasets: a language model, fine-tuned in a federation.
defaults:
  - _self_
  - override /model: smollm2
  - override /fl: lora

dataset:
  instruction: Answer briefly.  # prefixes every prompt whose record has no instruction
