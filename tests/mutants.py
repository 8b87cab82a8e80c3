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
        "loss = portion.scale * loss",
        "loss = portion.scale * loss / (b.weights * b.loss_mask.sum(1)).sum()",
    ),
    "the token count of the wrong window": (
        "train",
        "scale=self.portions_in_batch / (end - start)",
        "scale=1 / (end - start)",
    ),
    "Dr. GRPO divides by the width": (
        "objective",
        "(len(lengths) * cfg.max_completion_length)",
        "(len(lengths) * float(lengths.max()))",
    ),
    "grpo is a token mean": (
        "objective",
        'if normalizer != "token":',
        'if normalizer not in ("token", "sequence"):',
    ),
    "masked rows stay in the denominator": (
        "objective",
        "/ lengths.sum().clamp(min=1)",
        "/ lengths.clamp(min=1).sum()",
    ),
    "0 / 0 when all rows are masked": ("objective", "lengths.sum().clamp(min=1)", "lengths.sum()"),
    "masked rows leave the baseline": (
        "train",
        "rewards = batch.rewards[batch.is_last_step] #",
        "rewards = batch.rewards.where(batch.loss_mask.any(1), math.nan)[batch.is_last_step]  #",
    ),
    "the KL overflows outside the mask": (
        "objective",
        "logps = logps.where(mask, 0)  #",
        "logps = logps + 0  #",
    ),
    "a non-finite step is applied": ("train", "if not norm.isfinite():", "if False:"),
    "the KL's ratio is detached": ("objective", "kl = ratio * (u", "kl = ratio.detach() * (u"),
    "the KL is k1": ("objective", "ratio * (u.exp() - u - 1)", "ratio * -u"),
    "one ratio for a sequence": (
        "objective",
        "ratio = (logps - old).exp() #",
        "ratio = (logps - old).sum(1, keepdim=True).exp().expand_as(logps)  #",
    ),
    "clipping without the minimum": (
        "objective",
        "torch.minimum(ratio * A, ratio.clamp(low, high) * A)",
        "ratio.clamp(low, high) * A",
    ),
    "the optimizer never steps": ("train", "optimizer.step()", "pass"),
    "gradient clipping is skipped": ("train", "self.cfg.max_grad_norm or math.inf", "math.inf"),
    "the first learning rate is 0": (
        "objective",
        "rise = as_steps(cfg.warmup_steps, steps)",
        "rise = as_steps(cfg.warmup_steps, steps) or 1",
    ),
    "an unknown option is ignored": ("cli", "faults.append(str(unknown_option(name, config)))", "pass"),
    "rounding invents an advantage": ("objective", "if len(R.unique()) > 1:", "if len(R) > 1:"),
    "a variance floor": ("objective", "/ (R.std() + std_epsilon)", "/ R.std().clamp(min=0.01)"),
    "the population std": ("oracle", "(R.std() + std_epsilon)", "(R.std(correction=0) + std_epsilon)"),
    "groups by position": (
        "objective",
        "members = (group == label)",
        "members = (group.sort().values == label)",
    ),
    "groups by text": ("train", "lambda rollout: rollout.group)]", "lambda r: r.turns[0].prompt_ids)]"),
    "None counts as 0": (
        "objective",
        "core.advantages(rewards.double(),",
        "core.advantages(rewards.double().nan_to_num(0),",
    ),
    "an unreadable gold counts as right": ("rewards", "if its_golds else None", "if its_golds else 1.0"),
    "the parser loses the sign": ("answers", '-value if number["sign"] else value', "value"),
    "the parser reads only the tail": (
        "answers",
        'text.rpartition("</think>")[2]',
        'text.rpartition("</think>")[2][-300:]',
    ),
    "a hedge is paid": ("answers", "answers.append(earlier.answer)", "pass"),
    "unfinished reasoning is paid": ("answers", '"" if "<think>" in text else text', "text"),
    "the template's opening tag is missed": (
        "rewards",
        "if thought_is_open(prompt) else text",
        "if False else text",
    ),
    "no temperature in scoring": ("model", "self.lm_head(hidden) / temperature", "self.lm_head(hidden)"),
    "no temperature in the sampler": ("sampler", "logits / how.temperature", "logits"),
    "the ratio is taken against the top-k sampler": (
        "train -k top_k",
        "old_logps = batch.old_logps_or(logps.detach())",
        "old_logps = batch.old_logps_or(batch.sampler_logps.nan_to_num(0))",
    ),
    "the checkpoint's top-k is used": (
        "train -k defaults",
        "top_k=cfg.top_k or how.top_k,",
        'top_k=task.chat.source.json("generation_config.json").get("top_k", 0),',
    ),
    "the cache hides a token from itself": (
        "model",
        "device=self.device) <= position_ids",
        "device=self.device) < position_ids",
    ),
    "the cache is not moved with its rows": (
        "sampler",
        "cache.select(unfinished) positions",
        "pass\n        positions",
    ),
    "the sampler keeps stale weights": ("sampler", "twin = object.__new__(type(module))", "twin = module"),
    "sampler ranks keep stale weights": (
        "ranks -k separate",
        "if not (self.samplers or to_all):",
        "if not to_all:",
    ),
    "a group shares its seed": ("train", "{r.group} {r.index}", "{r.group}"),
    "every step has the same seed": ("train", "train {step}", "train"),
    "the user's seed is unused": ("train", "{policy.cfg.seed} train {step}", "train {step}"),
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
    "the reference follows the policy": (
        "train",
        "else copy.deepcopy(model, shared)",
        "else copy.copy(model)",
    ),
    "the mask comes from the pad id": (
        "train",
        "loss_mask=torch.arange(T) < lengths[:, None]",
        "loss_mask=torch.arange(T) < torch.tensor([[len(t.ids) - t.ids.count(2)] for t in turns])",
    ),
    "only one stop id counts": ("sampler", "ids[-1] in how.stop_ids", "ids[-1] in list(how.stop_ids)[:1]"),
    "a stop at the limit counts as cut off": (
        "sampler",
        "if ids[-1] in how.stop_ids:",
        "if ids[-1] in how.stop_ids and len(ids) < how.max_new_tokens:",
    ),
    "a stop token is invented": ("sampler", 'return "length"', 'ids.append(2); return "length"'),
    "left padding is attended": (
        "model",
        "live = attention_mask[b].nonzero()[:, 0].tolist()",
        "live = range(T)",
    ),
    "left padding shifts positions": (
        "model",
        "(attention_mask.long().cumsum(1) - 1).clamp(min=0)",
        "torch.ones_like(input_ids).cumsum(1) - 1",
    ),
    "packed sequences see each other": ("model", " if positions[earlier] < positions[token]]", "]"),
    "a loss predicts across a boundary": ("collate", ".where(goes_on, _IGNORE)", ""),
    "targets are off by one": (
        "model",
        "input_ids.new_tensor(before))",
        "(input_ids.new_tensor(before) - 1).clamp(min=0))",
    ),
    "unscored tokens are hidden from attention": (
        "model",
        "[1] * (width - gap) + [0] * gap",
        '[int(x != _IGNORE) for x in sequence["labels"]] + [0] * gap',
    ),
    "assistant_masks is ignored": ("collate", "for key in _LOSS_MASKS:", "for key in _LOSS_MASKS[:1]:"),
    "BOS is doubled": ("data", "dropwhile(lambda token: token == bos, ids)", "ids"),
    "BOS is missing": ("data", "if bos is None: return ids", "return ids"),
    "truncation cuts markers": ("data", "if ids[n] in chat.tokenizer.markers:", "if False:"),
    "truncation cuts image tokens": (
        "images",
        "if ids[n] in chat.tokenizer.markers:",
        "if ids[n] in chat.tokenizer.markers - {3}:",
    ),
    "samples are tokenised again": (
        "train -k sampled_ids",
        "rollout.turns.append(completion)",
        "completion.ids = task.chat.tokenize(task.chat.decode(completion.ids, True))[: len(completion.ids)]; "
        "rollout.turns.append(completion)",
    ),
    "bfloat16 weights": (
        "train -k bfloat16",
        'model.bfloat16_compute |= cfg.dtype == "bfloat16"',
        "model.to(getattr(torch, cfg.dtype))",
    ),
    "bfloat16 rotations": ("model", "position_ids, x.dtype)", "position_ids, self.compute_dtype)"),
    "bfloat16 logits": ("model", "logits.log_softmax(1)", "logits.bfloat16().log_softmax(1).float()"),
    "resume loses the optimizer": (
        "resume",
        'if self.optimizer and saved.content["optimizer"] and ranks.trains:',
        "if False:",
    ),
    "resume doubles log lines": ("resume", "file.truncate(size)", "pass"),
    "resume loses the order of prompts": (
        "resume -k boundary",
        "while self._epoch < epoch:",
        "if self._epoch < epoch:",
    ),
    "resume loses a synced reference": (
        "resume -k synced",
        "(cfg.sync_ref_model or cfg.sft_file or",
        "(cfg.sft_file or",
    ),
    "the reward ignores its weights": ("train -k records", "[weight * score for", "[score for"),
    "evaluation drops its last batch": (
        "evaluate",
        "range(0, len(task), self._rows_in_batch)",
        "range(0, max(1, len(task) - self._rows_in_batch + 1), self._rows_in_batch)",
    ),
    "evaluation is logged as training": ("evaluate", '"eval", "step": step} |', '"train", "step": step} |'),
    "pass@k draws with replacement": (
        "evaluate",
        "math.comb(n - right, k) / math.comb(n, k)",
        "(1 - right / n) ** k",
    ),
    "clipping is counted where it does not bind": (
        "objective",
        "(plain.ratio > high) & (A > 0)",
        "(plain.ratio > high)",
    ),
    "the sampler's softmax leaves out spare rows": (
        "train -k beyond",
        "_draw(model.lm_head(hidden),",
        "_draw(model.lm_head(hidden)[:, :266],",
    ),
    "a nested rope_theta is missed": (
        "pretrained",
        "return older | rope",
        'return older | rope | {"rope_theta": older["rope_theta"]}',
    ),
    "RoPE scaling is ignored": ("oracle", "if c.rope_scaling:", "if False:"),
    "an error costs the last update": (
        "endings -k error",
        "self._trouble = self._try_to_save()",
        'self._trouble = ""',
    ),
    "a half-applied step is saved": ("endings -k half", "self._marked = None", "pass"),
    "an edit goes unnoticed": (
        "twins -k announced",
        "reason = edited_definition() or touched_layer(self)",
        "reason = touched_layer(self)",
    ),
    "a hook goes unnoticed": (
        "twins -k announced",
        "if _has_hook(layer):",
        "if False:",
    ),
    "a memory keeps its first model": (
        "sampler -k given",
        "or model.original[0] is not self._twin.original[0]:",
        ":",
    ),
    "the shared cache hides a token from itself": (
        "twins -k grows",
        "<= self._places[:, :, None]",
        "< self._places[:, :, None]",
    ),
    "the entropy has no gradient": ("model", "g if d_entropy is None else", "g if True else"),
    "the tree shares across pictures": (
        "images -k tree",
        "id(pixels) if len(pixels) else None",
        "len(pixels)",
    ),
    "a term of one's own misses tied groups": (
        "edits -k tied",
        "entropy = zero_gradient.without_zero_gradient(entropy)",
        "entropy = entropy.detach()",
    ),
    "the KL takes the policy's normaliser": (
        "variants",
        "batch.weights, batch.kl_weights",
        "batch.weights, batch.weights",
    ),
    "a row's sampler correction is a token's": (
        "audit -k masked",
        'gap if level == "token" else gap.sum(1, keepdim=True)',
        "gap",
    ),
    "the entropy is a mean of micro-batch means": (
        "variants",
        ".sum() / self._tokens",
        ".sum() / batch.loss_mask.sum()",
    ),
    "tied rows are never read": ("train -k tied", "in (has_one, ~has_one)", "in (has_one,)"),
    "the pad token's embedding gets no gradient": (
        "model -k pad",
        "nn.Embedding(config.vocab_size, config.hidden_size)",
        "nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)",
    ),
    "held-out questions are trained on": ("held_out", "train if problem not in held_out]", "train]"),
    "dynamic sampling is not seeded": (
        "variants",
        'random.Random(f"{seed} {min(taken)}")',
        "random.Random()",
    ),
    "a weight without a gradient stands still": (
        "train -k clipping",
        "p.grad = torch.zeros_like(p)",
        "continue",
    ),
}


def places(name):
    """Each (file, match) of a mutant's piece."""
    pattern = r"\s+".join(map(re.escape, MUTANTS[name][1].split()))
    files = [*ROOT.glob("*.py"), *(ROOT / "plaingrpo").rglob("*.py")]
    return [(file, match) for file in files for match in re.finditer(pattern, file.read_text("utf-8"))]


def stale():
    """The mutants whose piece no longer stands exactly once in the source."""
    return [name for name in MUTANTS if len(places(name)) != 1]


def failing_test(name):
    (selection, _, new), [(file, match)] = MUTANTS[name], places(name)
    tests, *options = selection.split()
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("plaingrpo", "tests", "examples", "benchmarks", "docs"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
            shutil.copy(path, copy)
        text = match.string
        Path(copy, file.relative_to(ROOT)).write_text(
            text[: match.start()] + new + text[match.end() :], "utf-8"
        )
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"tests/test_{tests}.py", *options]
        done = subprocess.run(
            command, cwd=copy, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONPATH": copy}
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
