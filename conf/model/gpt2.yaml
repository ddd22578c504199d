# The smallest GPT-2.
defaults:
  - smollm2
  - _self_

name: openai-community/gpt2
