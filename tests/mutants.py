"""`make mutants`: plants each known fault in a copy of the source, and shows that a test fails."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Each fault: the tests that must notice it (tests/test_NAME.py), the file, its text, and what replaces that.
MUTANTS = {
    "a mean of micro-batch means": (
        "train",
        "grpo.py",
        "loss_scale * _loss(logps, micro, run.cfg).total",
        "loss_scale * _loss(logps, micro, run.cfg).total / (micro.weights * micro.loss_mask.sum(1)).sum()",
    ),
    "the token count of the wrong window": (
        "train",
        "grpo.py",
        "scale = plan.parts_per_generation / len(parts)",
        "scale = 1 / len(parts)",
    ),
    "Dr. GRPO divides by the width": (
        "objective",
        "grpo.py",
        "1 / (N * cfg.max_completion_length)",
        "1 / (N * mask.shape[1])",
    ),
    "grpo is a token mean": ("objective", "grpo.py", 'if cfg.loss_type == "grpo":', "if False:"),
    "masked rows stay in the denominator": (
        "objective",
        "grpo.py",
        "1 / lengths.sum().clamp(min=1)",
        "1 / lengths.clamp(min=1).sum()",
    ),
    "0 / 0 when all rows are masked": ("objective", "grpo.py", "lengths.sum().clamp(min=1)", "lengths.sum()"),
    "masked rows leave the baseline": (
        "train",
        "grpo.py",
        "advantages(batch.rewards[last],",
        "advantages(batch.rewards.where(batch.loss_mask.any(1), math.nan)[last],",
    ),
    "the KL overflows outside the mask": (
        "objective",
        "grpo.py",
        "logps = logps.where(mask, 0)  #",
        "logps = logps + 0  #",
    ),
    "a non-finite step is applied": ("train", "grpo.py", "if not math.isfinite(loss + norm):", "if False:"),
    "the KL's ratio is detached": (
        "objective",
        "grpo.py",
        "kl = kl * token_ratio",
        "kl = kl * token_ratio.detach()",
    ),
    "the KL is k1": ("objective", "grpo.py", "kl = u.exp() - u - 1", "kl = -u"),
    "one ratio for a sequence": (
        "objective",
        "grpo.py",
        "= log_ratio.exp()  #",
        "= log_ratio.sum(1, keepdim=True).exp().expand_as(logps)  #",
    ),
    "clipping without the minimum": (
        "objective",
        "grpo.py",
        "torch.minimum(ratio * A, clipped * A)",
        "clipped * A",
    ),
    "the optimizer never steps": ("train", "grpo.py", "optimizer.step()", "pass"),
    "gradient clipping is skipped": (
        "train",
        "grpo.py",
        "if 0 < cfg.max_grad_norm < norm + 1e-6:",
        "if False:",
    ),
    "the first learning rate is 0": (
        "objective",
        "grpo.py",
        "else int(cfg.warmup_steps)",
        "else int(cfg.warmup_steps)\n    warmup = warmup or 1",
    ),
    "an unknown option is ignored": (
        "cli",
        "plaingrpo/_options.py",
        "            raise refuse(name)",
        "            continue",
    ),
    "rounding invents an advantage": (
        "objective",
        "grpo.py",
        '(rewards - over_group("amax", rewards.where(scored, -math.inf)))',
        "rewards",
    ),
    "a variance floor": ("objective", "grpo.py", "centred / (std + 1e-4)", "centred / std.clamp(min=0.01)"),
    "the population std": ("oracle", "grpo.py", "(n - 1).clamp(min=1)", "n.clamp(min=1)"),
    "groups by position": (
        "objective",
        "grpo.py",
        "group.unique(return_inverse=True)[1]",
        "group.unique(return_inverse=True)[1].sort().values",
    ),
    "groups by text": (
        "train",
        "plaingrpo/_rollouts.py",
        "lambda rollout: rollout.row)]",
        "lambda r: r.turns[0].prompt_ids)]",
    ),
    "None counts as 0": (
        "objective",
        "grpo.py",
        "= _centre(rewards.double(), group)",
        "= _centre(rewards.double().nan_to_num(0), group)",
    ),
    "an unreadable gold counts as right": (
        "rewards",
        "plaingrpo/rewards.py",
        "if verdicts else None",
        "if verdicts else 1.0",
    ),
    "the parser loses the sign": ("rewards", "plaingrpo/rewards.py", '-1 if match["sign"] else 1', "1"),
    "the parser reads only the tail": (
        "rewards",
        "plaingrpo/rewards.py",
        "text = _plain(_conclusion(text))",
        "text = _plain(_conclusion(text))[-300:]",
    ),
    "the template's opening tag is missed": (
        "rewards",
        "plaingrpo/rewards.py",
        'prompt.rstrip().endswith("<think>")',
        "False",
    ),
    "no temperature in scoring": ("model", "model.py", "hidden / temperature,", "hidden,"),
    "no temperature in the sampler": ("sampler", "sampler.py", "logits.div_(how.temperature)", "logits"),
    "the ratio is taken against the top-k sampler": (
        "train -k top_k",
        "grpo.py",
        "old_logps_or(logps.detach())",
        "old_logps_or(batch.sampler_logps.nan_to_num(0))",
    ),
    "the checkpoint's top-k is used": (
        "train -k defaults",
        "plaingrpo/_start.py",
        "top_k=cfg.top_k,",
        'top_k=chat.source.json("generation_config.json").get("top_k", 0),',
    ),
    "the cache hides a token from itself": (
        "model",
        "model.py",
        "<= position_ids[:, None, :, None]",
        "< position_ids[:, None, :, None]",
    ),
    "the cache is not moved with its rows": ("sampler", "sampler.py", "cache.select(keep)", "pass"),
    "the sampler keeps stale weights": ("sampler", "plaingrpo/_kernels.py", "layer.prepared = None", "pass"),
    "sampler ranks keep stale weights": (
        "ranks -k separate",
        "plaingrpo/_ranks.py",
        "if self.samplers or (to_all and self.world > 1):",
        "if to_all and self.world > 1:",
    ),
    "a group shares its seed": ("train", "grpo.py", "{r.row} {r.index}", "{r.row}"),
    "every step has the same seed": ("train", "grpo.py", "{split} {step}", "{split}"),
    "the user's seed is unused": ("train", "grpo.py", "{run.cfg.seed} {split}", "{split}"),
    "dropout in train mode": (
        "train",
        "model.py",
        "x = self.embed_tokens(input_ids)",
        "x = F.dropout(self.embed_tokens(input_ids), 0.1, self.training)",
    ),
    "mode does not restore submodules": (
        "objective",
        "grpo.py",
        "module.training = training",
        "module.training = found[0][1]",
    ),
    "the reference follows the policy": (
        "train",
        "plaingrpo/_setup.py",
        "copy.deepcopy(model, shared)",
        "copy.copy(model)",
    ),
    "the mask comes from the pad id": (
        "train",
        "plaingrpo/_rollouts.py",
        "else len(turn.ids)]",
        "else sum(token != 2 for token in turn.ids)]",
    ),
    "only one stop id counts": (
        "sampler",
        "sampler.py",
        "token in how.stop_ids",
        "token in list(how.stop_ids)[:1]",
    ),
    "a stop at the limit counts as cut off": (
        "sampler",
        "sampler.py",
        "elif len(completion.ids) == how.max_new_tokens",
        "if len(completion.ids) == how.max_new_tokens",
    ),
    "a stop token is invented": (
        "sampler",
        "sampler.py",
        'completion.finish_reason = "length"',
        'completion.finish_reason = "length"; completion.ids.append(2)',
    ),
    "left padding is attended": (
        "model",
        "model.py",
        "_PackedAttention(position_ids, attention_mask)",
        "_PackedAttention(position_ids, None)",
    ),
    "left padding shifts positions": (
        "model",
        "model.py",
        "(real.cumsum(1) - 1).clamp(min=0)",
        "torch.ones_like(real).cumsum(1) - 1",
    ),
    "packed sequences see each other": ("model", "model.py", "yield context, run", "yield visible, run"),
    "a loss predicts across a boundary": (
        "collate",
        "collate.py",
        ".where(positions[:, 1:] > positions[:, :-1], _IGNORE)",
        "",
    ),
    "targets are off by one": ("model", "grpo.py", "[0, predictors]", "[0, predictors - 1]"),
    "unscored tokens are hidden from attention": (
        "model",
        "collate.py",
        "[1] * (width - gap) + [0] * gap",
        '[int(x != _IGNORE) for x in row["labels"]] + [0] * gap',
    ),
    "assistant_masks is ignored": (
        "collate",
        "collate.py",
        "for key in _LOSS_MASKS:",
        "for key in _LOSS_MASKS[:1]:",
    ),
    "BOS is doubled": ("data", "plaingrpo/_chat.py", "if token != self.bos), len(ids))", "), len(ids))"),
    "BOS is missing": ("data", "plaingrpo/_chat.py", "if self.bos is None:", "if True:"),
    "truncation cuts markers": ("data", "plaingrpo/_chat.py", "if token in self._markers:", "if False:"),
    "truncation cuts image tokens": (
        "images",
        "plaingrpo/_chat.py",
        "if token in self._markers:",
        "if token in self._markers - {3}:",
    ),
    "samples are tokenised again": (
        "train -k sampled_ids",
        "grpo.py",
        "rollout.turns.append(completion)",
        "ids = run.chat._encode(run.chat.decode(completion.ids, True))[: len(completion.ids)]; "
        "rollout.turns.append(replace(completion, ids=ids))",
    ),
    "bfloat16 weights": (
        "train -k bfloat16",
        "plaingrpo/_setup.py",
        'model.bfloat16_compute = cfg.dtype == "bfloat16"',
        "model.to(getattr(torch, cfg.dtype))",
    ),
    "bfloat16 rotations": (
        "model",
        "model.py",
        "position_ids, x.dtype)",
        "position_ids, self.compute_dtype)",
    ),
    "bfloat16 logits": ("model", "model.py", "z = h @ tile.T", "z = (h @ tile.T).bfloat16()"),
    "resume loses the optimizer": (
        "resume",
        "plaingrpo/_run.py",
        "if p.requires_grad and self.ranks.trains:",
        "if False:",
    ),
    "resume doubles log lines": (
        "resume",
        "plaingrpo/_folder.py",
        "file.truncate(sizes.get(name, 0))",
        "pass",
    ),
    "resume loses the order of prompts": (
        "resume -k boundary",
        "plaingrpo/_plan.py",
        "range(epoch - reached)",
        "range(min(1, epoch - reached))",
    ),
    "resume loses a synced reference": (
        "resume -k synced",
        "plaingrpo/_run.py",
        "(built or self.cfg.sync_ref_model)",
        "built",
    ),
    "the reward ignores its weights": (
        "train -k records",
        "plaingrpo/_scoring.py",
        "weight * score",
        "score",
    ),
    "evaluation drops its last batch": (
        "evaluate",
        "plaingrpo/_evaluation.py",
        "range(0, len(self.data), size)",
        "range(0, max(1, len(self.data) - size + 1), size)",
    ),
    "evaluation is logged as training": (
        "evaluate",
        "grpo.py",
        '                yield run.log("eval",',
        '                yield run.log("train",',
    ),
    "pass@k draws with replacement": (
        "evaluate",
        "plaingrpo/_metrics.py",
        "math.comb(n - right, k) / math.comb(n, k)",
        "(1 - right / n) ** k",
    ),
    "clipping is counted where it does not bind": (
        "objective",
        "grpo.py",
        "(ratio > high) & (A > 0)",
        "(ratio > high)",
    ),
    "the sampler's softmax leaves out spare rows": (
        "train -k beyond",
        "sampler.py",
        "_draw(model.lm_head(hidden),",
        "_draw(model.lm_head(hidden)[:, :266],",
    ),
    "a nested rope_theta is missed": (
        "pretrained",
        "plaingrpo/_pretrained.py",
        'rope.get("rope_theta", c.get("rope_theta", 10000.0))',
        'c.get("rope_theta", 10000.0)',
    ),
    "RoPE scaling is ignored": ("oracle", "model.py", "if scaling := c.rope_scaling:", "if scaling := None:"),
}


def stale():
    """The mutants whose text no longer stands exactly once in its file."""
    return [name for name, (_, file, old, _) in MUTANTS.items() if (ROOT / file).read_text().count(old) != 1]


def failing_test(name):
    selection, file, old, new = MUTANTS[name]
    tests, *options = selection.split()
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("plaingrpo", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
            shutil.copy(path, copy)
        Path(copy, file).write_text((ROOT / file).read_text().replace(old, new))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"tests/test_{tests}.py", *options]
        done = subprocess.run(
            command, cwd=copy, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": copy}
        )
    failure = re.search(r"^FAILED tests/(\S+?)(?:\[| - |$)", done.stdout, re.MULTILINE)
    return failure and failure[1]  # a mutant that merely breaks an import does not count


def main(names):
    if stale():
        raise SystemExit(f"These mutants no longer apply: {', '.join(stale())}")
    survivors = []
    with ThreadPoolExecutor(2) as pool:
        for name, test in zip(names, pool.map(failing_test, names), strict=True):
            print(f"{name:46} {test or 'SURVIVED'}", flush=True)
            survivors += [] if test else [name]
    print(f"{len(names) - len(survivors)} of {len(names)} mutants were caught.")
    raise SystemExit(bool(survivors))


if __name__ == "__main__":
    main(sys.argv[1:] or list(MUTANTS))
