"""A second trainer, in stock PyTorch, that replays a golden run. Each switch plants one fault in it."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from plaingrpo.models import load

from helpers import lines, write_rows

REFERENCE_MOVES_AFTER = 4  # updates: between two batches, so it does not matter when a trainer reads it


def log_probs(model, turns):
    """[N, T] and their mask, from one batch that is padded on the right."""
    sequences = [torch.tensor(prompt + ids) for prompt, ids, _ in turns]
    tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    logps = model.lm_head(model(tokens[:, :-1])).log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]
    mask = torch.zeros_like(logps, dtype=torch.bool)
    for n, (prompt, ids, _) in enumerate(turns):
        mask[n, len(prompt) - 1 : len(prompt) - 1 + len(ids)] = True
    return logps, mask


def turns_of(group, dtype):
    """Each turn as its prompt, its ids and its episode's advantage."""
    R = torch.tensor(group["rewards"], dtype=dtype)
    for n, A in enumerate((R - R.mean()) / (R.std() + 1e-4)):
        prompt = group["prompt_ids"]
        ids = group["completion_ids"][n]
        yield prompt, ids, A
        for turn in group["later_turns"][n] if "later_turns" in group else []:
            prompt = turn.get("prompt_ids") or prompt + ids + turn["message_ids"]
            ids = turn["ids"]
            yield prompt, ids, A


def rate_of(flags, done):
    rise = flags["warmup_steps"]
    share = done / rise if done < rise else (flags["max_steps"] - done) / (flags["max_steps"] - rise)
    return flags["learning_rate"] * share


def train(golden, output, fault=None, dtype="float64", updates=20):
    """Writes metrics.jsonl, and each update's weights. It says nothing of its precision."""
    flags = json.loads((golden / "config.json").read_text("utf-8"))
    groups = lines(golden / "rollouts.jsonl")
    model, _ = load(golden / ("start/adapter" if flags["lora_r"] else "start"), dtype, "cpu")
    reference = copy.deepcopy(model).requires_grad_(False)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    betas = (0.9, 0.95) if fault == "wrong betas" else (0.9, 0.999)
    matrices = {"params": [p for p in trained.values() if p.dim() > 1], "weight_decay": flags["weight_decay"]}
    norms = {"params": [p for p in trained.values() if p.dim() == 1], "weight_decay": 0.0}
    optimizer = torch.optim.AdamW([matrices, norms], betas=betas)

    records = []
    for done in range(updates):
        is_new = done % flags["num_iterations"] == 0
        if is_new:
            sampled = [group for group in groups if group["step"] == done]
            turns = [turn for group in sampled for turn in turns_of(group, getattr(torch, dtype))]
        logps, mask = log_probs(model, turns)
        if is_new or fault == "π_old is recomputed":
            old = logps.detach()
        ratio = (logps - old).exp()
        A = torch.stack([A for _, _, A in turns])[:, None]
        terms = -torch.minimum(ratio * A, ratio.clamp(0.8, 1.2) * A)
        if flags["like"] == "paper":
            u = (log_probs(reference, turns)[0] - logps) * mask
            terms = terms + flags["beta"] * (u.exp() - u - 1)
            loss = ((terms * mask).sum(1) / mask.sum(1)).mean()
        else:
            loss = terms[mask].mean()

        if fault != "the gradient is not cleared":
            optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        rate = rate_of(flags, done + 1 if fault == "the schedule is off by one" else done)
        records.append(
            {"step": done + 1, "loss": loss.item(), "grad_norm": norm.item(), "learning_rate": rate}
        )
        if fault == "no bias correction":
            rate *= undo_bias_correction(done + 1)
        for parameters in optimizer.param_groups:
            parameters["lr"] = rate
        optimizer.step()
        if fault == "the reference moves" and (done + 1) % REFERENCE_MOVES_AFTER == 0:
            reference.load_state_dict(model.state_dict())

        checkpoint = Path(output, f"checkpoint-{done + 1}")
        checkpoint.mkdir(parents=True)
        save_file({name: p.detach() for name, p in trained.items()}, checkpoint / "model.safetensors")
    write_rows(Path(output, "metrics.jsonl"), records)
    return Path(output)


def undo_bias_correction(step):
    return (1 - 0.9**step) / (1 - 0.999**step) ** 0.5
