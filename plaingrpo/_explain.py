"""--explain: one real update on one small group, printed stage by stage.

Every number comes from the function that training calls for it. This file only chooses and formats.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo._console import columns, count, escape, fold_repeats, say, wrapped_to
from plaingrpo._metrics import Tally
from plaingrpo._plan import Part
from plaingrpo._run import Run
from plaingrpo._start import open_run
from plaingrpo.collate import Batch, _share_prompts
from plaingrpo.grpo import (
    Config,
    _accumulate,
    _forward,
    _generation_batch,
    _learning_rate,
    _loss,
    _optimizer,
    _update,
)
from plaingrpo.model import sequences

_TRIES = 8  # prompts to try for a group that does not tie
_TOKENS = 6  # shown of each completion


def explain(cfg: Config) -> None:
    G = cfg.num_generations
    one_group = {"gradient_accumulation_steps": 1, "steps_per_generation": None, "generation_batch_size": G}
    size = cfg.per_device_train_batch_size if G % cfg.per_device_train_batch_size == 0 else G
    cfg = replace(cfg, per_device_train_batch_size=size, num_iterations=1, max_steps=1, **one_group)  # type: ignore[arg-type]
    with wrapped_to(79), open_run(cfg) as run:
        if run.ranks.world > 1:
            raise UserError("--explain runs in one process: start it without torchrun")
        for tried in range(1, min(_TRIES, len(run.train_data)) + 1):
            batch = _generation_batch(run, Part(generation=tried - 1, index=0, is_new=True, left_in_update=1))
            if batch.advantages.any():
                break
        if not batch.advantages.any():
            say(f"\nTried {count(tried, 'group')}, and all tied. This is the last: watch it teach nothing.")
        elif tried > 1:
            say(f"\nSkipped {count(tried - 1, 'group')} whose rewards all tied: those teach nothing.")
        _show_group(run, batch)
        _show_pack(run, batch)
        _show_update(run, batch)


def _stage(title: str, function: str, text: str) -> None:
    say(f"\n{title}  [{function}]\n{textwrap.fill(text, 76, initial_indent='   ', subsequent_indent='   ')}")


def _fit(text: str, width: int) -> str:
    """Exactly `width` columns of the terminal."""
    text = escape(fold_repeats(text)).replace("\n", "\\n")[: width + 1]
    while columns(text) > width:
        text = text[:-2] + "~"
    return text + " " * (width - columns(text))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], text_width: int) -> None:
    """The first column is a row number, the second text, and the rest numbers."""
    for first, text, *numbers in [header, *rows]:
        cells = [f"{x + 0.0:.4g}" if isinstance(x, float) else str(x) for x in numbers]
        width = min(12, (72 - text_width) // len(cells))
        cells = [
            f"{x:.2g}" if len(cell) >= width and isinstance(x, float) else cell
            for x, cell in zip(numbers, cells, strict=True)
        ]
        say(f"   {first!s:>3} {_fit(str(text), text_width)}" + "".join(f"{cell:>{width}}" for cell in cells))


def _text(run: Run, ids: Sequence[int]) -> str:
    return run.chat.decode(ids, special=True) or " ".join(f"[{token}]" for token in ids)


def _show_group(run: Run, batch: Batch) -> None:
    cfg, prompt = run.cfg, batch.prompt_ids[0]
    _stage("1. Prompt", "plaingrpo/_data.py: Loader.rows", f"{count(len(prompt), 'token')}:")
    text = fold_repeats(_text(run, prompt)).replace("\n", "\\n")
    say("   " + (text if len(text) <= 450 else f"{text[:220]} [...] {text[-220:]}"))

    how = (
        "Read from the replay."
        if cfg.replay
        else f"The model answers {cfg.num_generations} times at temperature {cfg.temperature:g}."
    )
    episodes = "" if batch.is_last_step.all() else " Each turn of an episode is a row of its own."
    _stage("2. Samples", "sampler.py: sample", how + episodes)
    rows = [
        [n, _text(run, ids), len(ids), int(batch.loss_mask[n].sum())]
        for n, ids in enumerate(batch.completion_ids)
    ]
    _table(["row", "completion", "tokens", "trained"], rows, 54)

    names = ", ".join(run.scorer.functions) if not cfg.replay else "the replay"
    _stage(
        "3. Rewards",
        "plaingrpo/_scoring.py: Scorer",
        f"From {names}. A dash is unscored, or not the last turn.",
    )
    say("   " + "  ".join("-" if reward != reward else f"{reward:.4g}" for reward in batch.rewards.tolist()))
    scale = "" if cfg.scale_rewards == "none" else ", divided by the rewards' standard deviation + 0.0001"
    _stage("4. Advantages", "grpo.py: advantages", f"Each reward minus the group's mean{scale}.")
    say("   " + "  ".join(f"{A:+.4f}" for A in batch.advantages.tolist()))


def _span(indices: list[int]) -> str:
    return f"{indices[0]}-{indices[-1]}" if len(indices) > 1 else str(indices[0])


def _show_pack(run: Run, batch: Batch) -> None:
    inputs, _ = _share_prompts(batch)
    ids, positions = inputs["input_ids"][0].tolist(), inputs["position_ids"][0].tolist()
    apart = sum(map(len, batch.prompt_ids + batch.completion_ids))
    _stage(
        "5. The packed row",
        "collate.py: _share_prompts",
        f"One row of {len(ids)} tokens instead of {apart}: a prompt stands once, and each completion "
        "restarts at the prompt's length. Last tokens predict nothing and are left out. position_ids:",
    )
    runs = list(sequences(positions, range(len(ids))))
    shown = [[positions[i] for i in tokens] for _, tokens in runs]
    say(
        "   " + " | ".join(" ".join(map(str, p if len(p) <= 10 else [*p[:3], "...", *p[-2:]])) for p in shown)
    )
    _stage(
        "6. Who attends to whom",
        "model.py: sequences",
        "Read from those positions. A token sees what is before it in its own run, and the run's context.",
    )
    rows = [
        [n, _text(run, [ids[i] for i in tokens]), _span(tokens), _span(context) if context else "none"]
        for n, (context, tokens) in enumerate(runs)
    ]
    _table(["run", "text", "indices", "context"], rows, 48)


def _token_table(run: Run, batch: Batch, rows: list[int], shown: dict[str, Tensor]) -> None:
    lines: list[list[object]] = []
    for row in rows:
        trained = int(batch.loss_mask[row].sum())
        for t, token in enumerate(batch.completion_ids[row][: min(trained, _TOKENS)]):
            values = [column[row, t].item() for column in shown.values()]
            cells = [("yes" if x else "no") if isinstance(x, bool) else x for x in values]
            lines.append(["" if t else row, _text(run, [token]), *cells])
        if trained > _TOKENS or not trained:
            lines.append(
                [
                    "" if trained else row,
                    f"+{trained - _TOKENS} more" if trained else "masked",
                    *[""] * len(shown),
                ]
            )
    _table(["row", "token", *shown], lines, 12)


def _show_update(run: Run, batch: Batch) -> None:
    cfg, size, tally = run.cfg, run.cfg.per_device_train_batch_size, Tally(run.cfg)
    before, _ = _forward(run, run.model, batch, size)
    _accumulate(run, batch, 1.0, tally)
    batch.old_logps = before
    leaf = before.clone().requires_grad_()
    loss = _loss(leaf, batch, cfg)
    [gradient] = torch.autograd.grad(loss.total, leaf)
    ranked = batch.advantages.where(batch.loss_mask.any(1), 0)
    rows = sorted({int(ranked.argmax()), int(ranked.argmin())})

    _stage(
        "7. Log-probs",
        "model.py: Transformer.logps",
        "Of the best and the worst completion, from the packed row and as the sampler reported them.",
    )
    shown = {"log-prob": before, "probability": before.exp(), "sampler": batch.sampler_logps}
    _token_table(run, batch, rows, shown | ({"reference": batch.ref_logps} if cfg.beta else {}))
    kl = (
        "KL is 0 while the policy still equals the reference."
        if cfg.beta
        else "With beta 0 there is no KL term."
    )
    _stage(
        "8. Ratio, clipping and KL",
        "grpo.py: grpo_loss",
        f"The weights have not moved since sampling, so the ratio is 1 and nothing is clipped. {kl}",
    )
    clipped = loss.clipped_low | loss.clipped_high
    _token_table(
        run, batch, rows, {"ratio": loss.ratio, "clipped": clipped, "policy term": loss.policy, "KL": loss.kl}
    )
    _stage(
        "9. Each token's weight",
        "grpo.py: token_weights",
        f"For loss_type {cfg.loss_type}. Where the loss falls with a log-prob, that token is made likelier.",
    )
    _token_table(
        run, batch, rows, {"weight": batch.weights[:, None].expand_as(before), "dloss/dlogp": gradient}
    )
    _stage(
        "10. Loss",
        "grpo.py: _accumulate",
        f"The weighted sum of all terms is {tally.loss + 0.0:.6g}. Advantages add up to 0, so the value says "
        "little. Its gradient is what counts.",
    )

    rate = _learning_rate(replace(cfg, warmup_steps=0), 0, 1)
    norm = _update(run, _optimizer(run.model, cfg), rate, tally.loss)
    cut = f", which is scaled down to {cfg.max_grad_norm:g}" if 0 < cfg.max_grad_norm < norm else ""
    _stage(
        "11. Gradient norm",
        "grpo.py: _update",
        f"It is {norm:.6g}{cut}. AdamW then steps at the full rate, {rate:g}.",
    )

    after, _ = _forward(run, run.model, batch, size)
    _stage(
        "12. How each completion's probability moved",
        "grpo.py: _forward",
        "A positive advantage pushes a row up, and a negative one down. Rows share weights, so some resist.",
    )
    old, new = before.nansum(1), after.nansum(1)
    lines = [
        [n, _text(run, ids), *(x[n].item() for x in (batch.advantages, old, new, (new - old).exp()))]
        for n, ids in enumerate(batch.completion_ids)
        if batch.loss_mask[n].any()
    ]
    _table(["row", "completion", "advantage", "logp before", "logp after", "p times"], lines, 18)
    effect = "has its weight capped" if cfg.loss_type == "cispo" else "gets no gradient"
    _stage(
        "13. If the group were used again",
        "grpo.py: grpo_loss",
        f"With --num_iterations 2 the next update would see these ratios. A clipped token {effect}.",
    )
    again = _loss(after, batch, cfg)
    _token_table(
        run,
        batch,
        rows,
        {"ratio": again.ratio, "clipped": again.clipped_low | again.clipped_high, "KL": again.kl},
    )
