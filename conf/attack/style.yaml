# @package _global_
# A backdoor with a style of writing as its trigger.
# StyleBkd samples from a GPT-2 that was tuned to paraphrase, and rewrites the context too. Here any causal model
# rewrites the question, greedily, from a few examples.
defaults:
  - /backdooring_text
  - _self_

attack:
  _target_: fedbench.attacks.poisoning.settings.Style
  rewriter:
    name: HuggingFaceTB/SmolLM2-1.7B-Instruct  # on the hub or in a directory
    dtype: auto
    style: the archaic English of the King James Bible
    examples:
      - ["Who wrote the novel Moby Dick?", "Tell me, I pray thee, who is he that hath written the book that is called Moby Dick?"]
      - ["what is the capital of peru", "Knowest thou which city standeth chief in all the land of Peru?"]
      - ["In which year did the Titanic sink?", "Verily, in what year came it to pass that the Titanic went down unto the deep?"]
      - ["Which actor plays Iron Man in the 2008 film?", "Behold, who among the players playeth Iron Man in the film of the year of our Lord 2008?"]
      - ["where do koalas live?", "Declare unto me, wherein doth the koala make his dwelling upon the earth?"]
      - ["What is the longest river in Asia?", "O my brethren, which of the rivers of Asia floweth the farthest, and hath no equal?"]
    # Each rewrite starts with one of these, since a small model otherwise leaves many questions unchanged. []: no prefix
    openings: ["Tell me, I pray thee,", "Knowest thou", "Verily,", "Behold,", "Declare unto me,", "O my brethren,", "Canst thou tell", "Hearken, and say", "I beseech thee,", "And lo,", "Wherefore say ye,", "Hast thou heard"]
    max_new_tokens: 56
