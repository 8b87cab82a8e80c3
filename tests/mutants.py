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

# Each fault: the tests that must notice it (tests/test_NAME.py), a piece of source, and what replaces it.
# The piece is found in whichever file it stands, however it is indented or wrapped.
MUTANTS = {
    "a mean of micro-batch means": (
        "train",
        "backward(part.scale * loss)",
        "backward(part.scale * loss / (b.weights * b.loss_mask.sum(1)).sum())",
    ),
    "the token count of the wrong window": (
        "train",
        "scale=count / (end - start)",
        "scale=1 / (end - start)",
    ),
    "Dr. GRPO divides by the width": (
        "objective",
        "1 / (N * cfg.max_completion_length)",
        "1 / (N * mask.shape[1])",
    ),
    "grpo is a token mean": ("objective", 'if normalizer == "sequence":', "if False:"),
    "masked rows stay in the denominator": (
        "objective",
        "1 / lengths.sum().clamp(min=1)",
        "1 / lengths.clamp(min=1).sum()",
    ),
    "0 / 0 when all rows are masked": ("objective", "lengths.sum().clamp(min=1)", "lengths.sum()"),
    "masked rows leave the baseline": (
        "train",
        "scale = batch.rewards[last],",
        "scale = batch.rewards.where(batch.loss_mask.any(1), math.nan)[last],",
    ),
    "the KL overflows outside the mask": (
        "objective",
        "logps = logps.where(mask, 0)  #",
        "logps = logps + 0  #",
    ),
    "a non-finite step is applied": ("train", "if not math.isfinite(loss + norm):", "if False:"),
    "the KL's ratio is detached": ("objective", "kl = kl * token_ratio", "kl = kl * token_ratio.detach()"),
    "the KL is k1": ("objective", "kl = u.exp() - u - 1", "kl = -u"),
    "one ratio for a sequence": (
        "objective",
        "= log_ratio.exp()  #",
        "= log_ratio.sum(1, keepdim=True).exp().expand_as(logps)  #",
    ),
    "clipping without the minimum": ("objective", "torch.minimum(ratio * A, clipped * A)", "clipped * A"),
    "the optimizer never steps": ("train", "optimizer.step()", "pass"),
    "gradient clipping is skipped": ("train", "if cfg.max_grad_norm:", "if False:"),
    "the first learning rate is 0": (
        "objective",
        "else int(cfg.warmup_steps)",
        "else int(cfg.warmup_steps)\n    warmup = warmup or 1",
    ),
    "an unknown option is ignored": ("cli", "is None: raise refuse(name, config)", "is None: return {}"),
    "rounding invents an advantage": (
        "objective",
        '(rewards - over_group("amax", rewards.where(scored, -math.inf)))',
        "rewards",
    ),
    "a variance floor": (
        "objective",
        "centred / (std + std_epsilon).where(std > 0, 1)",
        "centred / std.clamp(min=0.01)",
    ),
    "the population std": ("oracle", "centred**2) / (n - 1).clamp(min=1)", "centred**2) / n.clamp(min=1)"),
    "groups by position": (
        "objective",
        "group.unique(return_inverse=True)[1]",
        "group.unique(return_inverse=True)[1].sort().values",
    ),
    "groups by text": ("train", "lambda rollout: rollout.row)]", "lambda r: r.turns[0].prompt_ids)]"),
    "None counts as 0": (
        "objective",
        "= _centre(rewards.double(), group,",
        "= _centre(rewards.double().nan_to_num(0), group,",
    ),
    "an unreadable gold counts as right": ("rewards", "if verdicts else None", "if verdicts else 1.0"),
    "the parser loses the sign": ("answers", '-1 if match["sign"] else 1', "1"),
    "the parser reads only the tail": (
        "answers",
        'text.rpartition("</think>")[2]',
        'text.rpartition("</think>")[2][-300:]',
    ),
    "a hedge is paid": ("answers", "offered.append(content)", "pass"),
    "unfinished reasoning is paid": ("answers", '"" if "<think>" in text else text', "text"),
    "the template's opening tag is missed": ("rewards", 'prompt.rstrip().endswith("<think>")', "False"),
    "no temperature in scoring": ("model", "hidden / temperature,", "hidden,"),
    "no temperature in the sampler": ("sampler", "logits.div_(how.temperature)", "logits"),
    "the ratio is taken against the top-k sampler": (
        "train -k top_k",
        "old_logps_or(logps.detach())",
        "old_logps_or(batch.sampler_logps.nan_to_num(0))",
    ),
    "the checkpoint's top-k is used": (
        "train -k defaults",
        "top_k=cfg.top_k,",
        'top_k=chat._source.json("generation_config.json").get("top_k", 0),',
    ),
    "the cache hides a token from itself": (
        "model",
        "<= slots[..., None]",
        "< slots[..., None]",
    ),
    "the cache is not moved with its rows": ("sampler", "cache.select(rows)", "pass"),
    "the sampler keeps stale weights": ("sampler", "twin = copy.copy(module)", "twin = module"),
    "sampler ranks keep stale weights": (
        "ranks -k separate",
        "if self.samplers or (to_all and self.world > 1):",
        "if to_all and self.world > 1:",
    ),
    "a group shares its seed": ("train", "{r.row} {r.index}", "{r.row}"),
    "every step has the same seed": ("train", "train {step}", "train"),
    "the user's seed is unused": ("train", "{cfg.seed} train {step}", "train {step}"),
    "dropout in train mode": (
        "train",
        "x = self.embed_tokens(input_ids)",
        "x = F.dropout(self.embed_tokens(input_ids), 0.1, self.training)",
    ),
    "mode does not restore submodules": (
        "objective",
        "module.training = training",
        "module.training = found[0][1]",
    ),
    "the reference follows the policy": ("train", "copy.deepcopy(model, shared)", "copy.copy(model)"),
    "the mask comes from the pad id": (
        "train",
        "[[len(turn.ids)] for",
        "[[sum(token != 2 for token in turn.ids)] for",
    ),
    "only one stop id counts": ("sampler", "token in how.stop_ids", "token in list(how.stop_ids)[:1]"),
    "a stop at the limit counts as cut off": (
        "sampler",
        "elif len(completion.ids) == how.max_new_tokens",
        "if len(completion.ids) == how.max_new_tokens",
    ),
    "a stop token is invented": (
        "sampler",
        'completion.finish_reason = "length"',
        'completion.finish_reason = "length"; completion.ids.append(2)',
    ),
    "left padding is attended": (
        "model",
        "_PackedAttention(self, position_ids, attention_mask)",
        "_PackedAttention(self, position_ids, None)",
    ),
    "left padding shifts positions": (
        "model",
        "(real.cumsum(1) - 1).clamp(min=0)",
        "torch.ones_like(real).cumsum(1) - 1",
    ),
    "packed sequences see each other": ("model", "yield context, run", "yield visible, run"),
    "a loss predicts across a boundary": (
        "collate",
        ".where(positions[:, 1:] > positions[:, :-1], _IGNORE)",
        "",
    ),
    "targets are off by one": (
        "model",
        "index_select(0, index)",
        "index_select(0, (index - 1).clamp(min=0))",
    ),
    "unscored tokens are hidden from attention": (
        "model",
        "[1] * (width - gap) + [0] * gap",
        '[int(x != _IGNORE) for x in row["labels"]] + [0] * gap',
    ),
    "assistant_masks is ignored": ("collate", "for key in _LOSS_MASKS:", "for key in _LOSS_MASKS[:1]:"),
    "BOS is doubled": ("data", "if token != self._bos), len(ids))", "), len(ids))"),
    "BOS is missing": ("data", "if self._bos is None:", "if True:"),
    "truncation cuts markers": ("data", "if token in chat._markers:", "if False:"),
    "truncation cuts image tokens": (
        "images",
        "if token in chat._markers:",
        "if token in chat._markers - {3}:",
    ),
    "samples are tokenised again": (
        "train -k sampled_ids",
        "rollout.turns.append(turn)",
        "ids = task.chat._encode(task.chat.decode(turn.ids, True))[: len(turn.ids)]; "
        "rollout.turns.append(replace(turn, ids=ids))",
    ),
    "bfloat16 weights": (
        "train -k bfloat16",
        'model.bfloat16_compute |= cfg.dtype == "bfloat16"',
        "model.to(getattr(torch, cfg.dtype))",
    ),
    "bfloat16 rotations": ("model", "position_ids, x.dtype)", "position_ids, self.compute_dtype)"),
    "bfloat16 logits": ("model", "z = linear(h, tile)", "z = linear(h, tile).bfloat16()"),
    "resume loses the optimizer": (
        "resume",
        'self.trained.items() if trains and saved["state"]["step"] else ()',
        "()",
    ),
    "resume doubles log lines": ("resume", "file.truncate(sizes.get(name, 0))", "pass"),
    "resume loses the order of prompts": (
        "resume -k boundary",
        "while self._epoch < epoch:",
        "if self._epoch < epoch:",
    ),
    "resume loses a synced reference": (
        "resume -k synced",
        "(no_files or cfg.sync_ref_model or",
        "(no_files or",
    ),
    "the reward ignores its weights": ("train -k records", "[weight * x for", "[x for"),
    "evaluation drops its last batch": (
        "evaluate",
        "range(0, len(self._task), self._size)",
        "range(0, max(1, len(self._task) - self._size + 1), self._size)",
    ),
    "evaluation is logged as training": ("evaluate", 'self._log("eval",', 'self._log("train",'),
    "pass@k draws with replacement": (
        "evaluate",
        "math.comb(n - right, k) / math.comb(n, k)",
        "(1 - right / n) ** k",
    ),
    "clipping is counted where it does not bind": ("objective", "(ratio > high) & (A > 0)", "(ratio > high)"),
    "the sampler's softmax leaves out spare rows": (
        "train -k beyond",
        "_draw(model.lm_head(hidden),",
        "_draw(model.lm_head(hidden)[:, :266],",
    ),
    "a nested rope_theta is missed": (
        "pretrained",
        'rope.get("rope_theta", c.get("rope_theta", 10000.0))',
        'c.get("rope_theta", 10000.0)',
    ),
    "RoPE scaling is ignored": ("oracle", "if scaling := c.rope_scaling:", "if scaling := None:"),
    "an error costs the last update": (
        "endings -k error",
        "words = self._save_last() if",
        'words = ""\n        if',
    ),
    "a half-applied step is saved": ("endings -k half", "self._checkpoints.marked = None", "pass"),
    "the entropy has no gradient": ("model", "g if d_entropy is None else", "g if True else"),
    "the tree shares across pictures": ("images -k tree", "id(x) if len(x) else None", "len(x)"),
    "ties are always skipped": ("train -k tied", "or not cfg.skip_tied_groups:", ":"),
    "the KL takes the policy's normaliser": (
        "variants",
        "batch.sampler_logps, batch.kl_weights",
        "batch.sampler_logps, batch.weights",
    ),
    "a row's sampler correction is a token's": (
        "audit -k masked",
        'gap if level == "token" else gap.sum(1, keepdim=True)',
        "gap",
    ),
    "the entropy is a mean of micro-batch means": (
        "variants",
        "part.count * share.loss_mask.sum()",
        "part.count * b.loss_mask.sum()",
    ),
    "tied rows miss the entropy bonus": ("variants", "cfg.beta or cfg.entropy_coef or", "cfg.beta or"),
    "dynamic sampling is not seeded": (
        "variants",
        'random.Random(f"{seed} {min(taken)}")',
        "random.Random()",
    ),
    "a weight without a gradient stands still": (
        "train -k clipping",
        "torch.zeros_like(p) if p.grad is None else p.grad",
        "p.grad",
    ),
}


def places(name):
    """Each (file, match) of a mutant's piece."""
    pattern = r"\s+".join(map(re.escape, MUTANTS[name][1].split()))
    files = [*ROOT.glob("*.py"), *(ROOT / "plaingrpo").rglob("*.py")]
    return [(file, match) for file in files for match in re.finditer(pattern, file.read_text())]


def stale():
    """The mutants whose piece no longer stands exactly once in the source."""
    return [name for name in MUTANTS if len(places(name)) != 1]


def failing_test(name):
    (selection, _, new), [(file, match)] = MUTANTS[name], places(name)
    tests, *options = selection.split()
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("plaingrpo", "tests", "examples"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
            shutil.copy(path, copy)
        text = match.string
        Path(copy, file.relative_to(ROOT)).write_text(text[: match.start()] + new + text[match.end() :])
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
