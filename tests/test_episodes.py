from pathlib import Path

import pytest
import torch

from plaingrpo import UserError, core
from plaingrpo.journal.metrics import SAMPLER_GAP
from plaingrpo.run_folder.log_files import turns_of

import helpers
from helpers import END, close, run, write_rows


@pytest.fixture
def trained(monkeypatch):
    """The rows of each part of each update."""
    seen, real = [], core.Policy.backward

    def backward(policy, batch, portion):
        seen.append(batch[portion.indices(batch)])
        return real(policy, batch, portion)

    monkeypatch.setattr(core.Policy, "backward", backward)
    return seen


def test_each_turn_is_a_row_on_the_sampled_ids_with_its_trajectorys_advantage(episodes, trained):
    rows = write_rows("chat.jsonl", [{"question": "Q"}] * 2)
    done = run(episodes, train_file=rows, max_steps=1)
    [batch], row, counts = trained, 0, set()
    for line in done.rollouts:
        for n in range(4):
            counts.add(len(steps := turns_of(line, n)))
            assert line["rewards"][n] == sum(sum(turn["ids"]) for turn in steps) % 7 / 7
            for t, turn in enumerate(steps):
                assert (batch.completion_ids[row], batch.loss_mask[row].sum()) == (
                    turn["ids"],
                    len(turn["ids"]),
                )
                assert batch.advantages[row] == line["advantages"][n]
                assert batch.is_last_step[row] == (t == len(steps) - 1) == ~batch.rewards[row].isnan()
                if t:
                    before = steps[t - 1]["prompt_ids"] + steps[t - 1]["ids"]
                    bridge = f"<|im_end|>\n<|im_start|>user\nagain {2 * t}<|im_end|>\n<|im_start|>assistant\n"
                    assert (
                        batch.prompt_ids[row]
                        == before + helpers.tokenizer().encode(bridge).ids[before[-1] == END :]
                    )
                row += 1
        assert sum(line["advantages"]) == pytest.approx(0, abs=1e-12)  # over trajectories, not over rows
    assert row == len(batch) and len(counts) > 1 and max(counts) == 3 and done.series(SAMPLER_GAP)[0] < 1e-10


def test_the_environment_sees_the_row_and_the_conversation(base):
    calls, scored = [], []

    def env(row, conversation):
        calls.append((row, [message["role"] for message in conversation], conversation[0]["content"]))
        return {"role": "tool", "content": "hint"}

    reward = lambda completions, **_: scored.extend(completions) or [0] * len(completions)  # noqa: E731
    run(base, env=env, reward=reward, max_turns=3, max_steps=1, shuffle_dataset=False)
    assert calls[0] == ({"prompt": "0?", "answer": "0"}, ["user", "assistant"], "0?")
    assert calls[-1][1] == ["user", "assistant", "tool", "assistant"] and len(calls) == 16
    assert [message["role"] for message in scored[0]] == ["assistant", "tool"] * 2 + ["assistant"]


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_uneven_portions_change_nothing(base, trained, monkeypatch, loss_type):
    """The weights stand still, so three updates must average to the one that takes all 16 rows."""
    grads, real = [], core.Policy.clip_gradient

    def clip(policy):
        grads.append(torch.cat([p.grad.flatten() for p in policy.model.parameters()]))
        return real(policy)

    monkeypatch.setattr(core.Policy, "clip_gradient", clip)
    base |= {"env": lambda row, _: "again" if row["answer"] == "0" else None, "max_turns": 2}
    base |= {"learning_rate": 0, "loss_type": loss_type, "shuffle_dataset": False}
    base |= {"generation_batch_size": 12, "per_device_train_batch_size": 4}
    whole, thirds = run(base, gradient_accumulation_steps=3, max_steps=1), run(base, max_steps=3)
    assert [len(batch) for batch in trained] == [16, 6, 6, 4]
    close(sum(thirds.series("loss")) / 3, whole.series("loss")[0])
    close(sum(grads[1:]) / 3, grads[0])
    assert thirds.rollouts == whole.rollouts
    for name in ("reward", "turns", "completions/mean_length"):
        assert thirds.series(name) == whole.series(name)


def test_an_episode_costs_tokens_in_proportion_to_its_turns(base, monkeypatch):
    seen, embed = {True: 0, False: 0}, torch.nn.functional.embedding

    def watched(ids, *rest):
        seen[torch.is_inference_mode_enabled()] += ids.numel()
        return embed(ids, *rest)

    monkeypatch.setattr(torch.nn.functional, "embedding", watched)
    done = run(base, env=lambda *_: "go on", max_turns=12, max_steps=1, skip_tied_groups=False)
    lasts = [turns_of(line, n)[-1] for line in done.rollouts for n in range(4)]
    once = sum(len(turn["prompt_ids"] + turn["ids"]) for turn in lasts)
    assert done.series("turns") == [12] and 0.8 * once < min(seen.values()) <= max(seen.values()) < once


def test_episodes_replay(episodes):
    first = run(episodes)
    close(
        run(episodes, replay=first.path / "rollouts.jsonl", env=None, reward=None).weights, first.weights, 0
    )


@pytest.mark.parametrize(("body", "cause"), [("1 / 0", "raised ZeroDivisionError"), ("7", "returned 7")])
def test_a_failing_environment_names_the_row_and_costs_no_checkpoint(base, body, cause):
    Path("env.py").write_text(
        f"def step(row, conversation):\n    return {body} if row['answer'] == '4' else None", "utf-8"
    )
    with pytest.raises(UserError, match=f"'step', on row 5 of train.jsonl, {cause}"):
        run(base, env="env.py:step", shuffle_dataset=False, save_steps=1, output_dir="out")
    assert Path("out/checkpoint-2/state.json").exists()


def test_stored_episodes_grow_with_their_turns_and_replay(base):
    base |= {"max_steps": 1, "max_completion_length": 2, "per_device_train_batch_size": 4}
    sizes = []
    for count in (4, 40):
        done = run(base, env=lambda *_: "Go on, there is more to say.", max_turns=count)
        sizes.append((done.path / "rollouts.jsonl").stat().st_size)
    assert sizes[1] < 12 * sizes[0]
    close(run(base, replay=str(done.path / "rollouts.jsonl")).weights, done.weights)
