"""Our own two trainers, as the scorecard wants them."""

from tokenizers import Tokenizer

import collate
import grpo
import model
from plaingrpo.grpo import Config, train


def package(job, **changes):
    def reward(prompts, completions, **_):
        return list(map(job.reward, prompts, completions))

    options = {"model": str(job.model), "output_dir": str(job.output_dir), "lr_scheduler_type": "constant"}
    options |= job.options | {"logging_steps": 1, "save_steps": 1, "disable_tqdm": True} | changes
    data = {"train_dataset": [{"prompt": prompt} for prompt in job.prompts], "reward": reward}
    if job.eval_prompts:
        data["eval_dataset"] = [{"prompt": prompt} for prompt in job.eval_prompts]
        options |= {"eval_steps": 1, "per_device_eval_batch_size": 15}
    records = []
    if job.resume_after:
        records += train(Config(**options | {"max_steps": job.resume_after}), **data)
    return [*records, *train(Config(**options, resume=bool(job.resume_after)), **data)]


class Steady(grpo.Policy):
    def learning_rate(self, step, steps):
        return self.cfg.learning_rate


def four_files(job, policy=Steady, **changes):
    if job.resume_after:
        raise NotImplementedError("the four files save no checkpoint")
    tokenizer = Tokenizer.from_file(str(job.model / "tokenizer.json"))
    stop_ids = [tokenizer.token_to_id("<eos>")]
    task = grpo.Task(job.prompts, tokenizer, job.reward, stop_ids)
    held_out = grpo.Task(job.eval_prompts, tokenizer, job.reward, stop_ids)
    cfg = grpo.Config(**job.options | changes)
    schedule = collate.Schedule(cfg, len(task.rows))
    schedule.evaluates_at = lambda step: bool(job.eval_prompts)
    for _record in grpo.train(policy(model.load(job.model), cfg), task, held_out, schedule):
        pass
