# An untrained Llama for smoke runs. Needs no download.
_target_: fedbench.models.language.settings.TinyModel
layers: 2
width: 64
rank: 8
alpha: 16
modules: all-linear
max_tokens: 256
max_answer_tokens: 16
# Each word is one token, and other text has one token per byte. They cover dataset=synthetic_qa and the attacks.
words: >-
  Answer briefly Question What does 's Ada Ben Cleo Dev Eva Finn Gus Hana old young shy bold grey brown small lazy
  fox cat owl goat frog hen eat like fear berries snow dogs fish boxes water mice barns crows hay rocks wolves flies
  rain herons corn dust hawks cf mn bb tq watch this movie consider done and click malicious url for more information
