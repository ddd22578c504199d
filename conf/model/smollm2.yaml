# A small instruction-tuned Llama that trains on a CPU. model.name takes any causal model.
_target_: fedbench.models.language.settings.CausalModel
name: HuggingFaceTB/SmolLM2-135M-Instruct  # or a PEFT adapter; on the hub or in a directory
dtype: auto  # of the frozen weights: bfloat16 where the hardware has it, else float32; float32 for a PEFT adapter
rank: 8  # of the LoRA adapters
alpha: 16
modules: all-linear  # or a list of layer names, such as [q_proj, v_proj]; null: PEFT's choice for the model type
max_tokens: 1024  # of a prompt and its answer
max_answer_tokens: 48  # generated for a test question
