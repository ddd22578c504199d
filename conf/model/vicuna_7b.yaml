# ProtegoFed's model and adapters. The weights alone take 14 GB.
defaults:
  - smollm2
  - _self_

name: lmsys/vicuna-7b-v1.5
rank: 4
alpha: 8
modules: [q_proj, v_proj]
max_answer_tokens: 128
