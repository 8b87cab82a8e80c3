"""The scorecard of TRL's GRPOTrainer: `python examples/trl_scorecard.py`. It needs `pip install trl`."""

# mypy: disable-error-code="import-not-found, import-untyped, attr-defined"
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from plaingrpo.audit import scorecard

QUIET_ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}


def train(job: Any, trainer_class: Any = GRPOTrainer, **changes: Any) -> Any:
    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float | None]:
        return list(map(job.reward, prompts, completions))

    options = job.options | QUIET_ON_CPU | {"lr_scheduler_type": "constant", "logging_steps": 1} | changes
    if job.eval_prompts:
        options |= {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 15}
    data = [Dataset.from_dict({"prompt": prompts}) for prompts in (job.prompts, job.eval_prompts)]
    if job.resume_after:  # a shorter run ends with a checkpoint
        first = GRPOConfig(str(job.output_dir), **options | {"max_steps": job.resume_after})
        trainer_class(str(job.model), reward, first, *data).train()
    trainer = trainer_class(str(job.model), reward, GRPOConfig(str(job.output_dir), **options), *data)
    trainer.train(resume_from_checkpoint=bool(job.resume_after))
    return trainer.state.log_history


if __name__ == "__main__":
    print(scorecard(train))
