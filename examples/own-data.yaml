# A first run on your own questions, on a CPU. docs/own-data.md says what to expect, and what to change.
#
#   python grpo.py --config examples/own-data.yaml --train_file data.csv
#
# It suits a few hundred rows, with the columns `question` and `answer`, whose answers are a number or a word.

model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Reply with the answer only.
max_completion_length: 24        # tokens: room for one short sentence

num_generations: 8
per_device_train_batch_size: 32  # so each update is on 4 questions
learning_rate: 2.0e-5
max_steps: 40

eval_holdout: 0.2                # this share of the rows is never trained on, and gives the verdict
num_generations_eval: 4
per_device_eval_batch_size: 64
eval_greedy: true
