"""An edit acts, or the run is refused. The three of docs/library.md are applied from the page itself."""

import ast
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks.edits import edited
from plaingrpo import UserError, core, edits
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Policy, config_of, log_probs
from plaingrpo.models import load
from plaingrpo.report import write_report

import helpers
from helpers import ROOT, Folder, close, write_copy
from helpers import run_copy as run

TITLES = ["Top entropy", "Curriculum", "Distillation"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return str(helpers.write_model(tmp_path_factory.mktemp("teacher"), num_hidden_layers=1))


@pytest.fixture
def copy(base, teacher):
    """Writes the edit to mine.py, and returns the options of a small run of it."""

    def write(title):
        Path("mine.py").write_text(edited(title), encoding="utf-8")
        own = {"teacher": teacher} if title == "Distillation" else {}
        return base | own | {"lr_scheduler_type": "constant"}

    return write


@pytest.mark.parametrize("title", TITLES)
def test_an_edit_is_about_ten_lines_of_public_names(title):
    original, source = (ROOT / "grpo.py").read_text("utf-8"), edited(title)
    added = Counter(source.splitlines()) - Counter(original.splitlines())
    assert sum(n for line, n in added.items() if line) <= 11

    def names(text):
        nodes = ast.walk(ast.parse(text))
        return {
            getattr(node, key) for node in nodes for key in ("attr", "id", "module") if hasattr(node, key)
        }

    new = names(source) - names(original) - {"_"}
    assert new and not [name for name in new if name.startswith("_") or "._" in name]


@pytest.mark.parametrize("title", TITLES)
def test_an_edit_acts_and_neither_the_split_nor_a_resume_changes_it(title, copy, base):
    options = copy(title) | {"num_iterations": 2, "max_steps": 6}  # so that a checkpoint holds a batch
    whole = run(options | {"output_dir": "whole"})
    plain = helpers.run({name: x for name, x in options.items() if name != "teacher"})
    assert max((whole.weights[name] - x).abs().max() for name, x in plain.weights.items()) > 1e-3

    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "output_dir": "split"}
    close(run(options | split).weights, whole.weights)

    run(options | {"output_dir": "broken"}, stop_at=3)
    run({"resume": True, "output_dir": "broken"}).assert_identical(whole)


@pytest.mark.slow
@pytest.mark.parametrize("title", TITLES)
def test_an_edit_reaches_the_same_weights_on_two_ranks(title, copy):
    options = copy(title) | {"beta": 0.1}
    alone = run(options | {"output_dir": "alone"})
    ranks = helpers.start_ranks(2, run, options | {"per_device_train_batch_size": 4, "output_dir": "two"})
    assert [helpers.finish(process) for process in ranks] == [0, 0]
    Folder("two").assert_equal_up_to_rounding(alone)


def test_only_the_top_fifth_by_entropy_has_a_weight(copy):
    options = copy("Top entropy") | {"num_generations": 8, "max_completion_length": 12}
    cfg = config_of("mine.py")(
        **options | {"max_steps": 1, "per_device_train_batch_size": 48, "learning_rate": 0}
    )
    model, chat = load(cfg.model, cfg.dtype)
    task, _ = open_tasks(cfg, chat)
    policy = Policy.of(model, cfg)
    grpo = cfg.program.module
    next(
        record
        for record in grpo.train(policy, task, task, grpo.Schedule(cfg, 6))
        if record["mode"] == "train"
    )
    batch = policy.batch
    _, entropy, mask = log_probs(model, batch.prompt_ids, batch.completion_ids)
    learns = batch.weights > 0
    assert entropy[learns].min() > entropy[mask & ~learns].max()
    assert 0.2 * mask.sum() - 1 <= learns.sum() <= 0.2 * mask.sum() + 8  # a group's first tokens tie


def test_the_curriculum_draws_the_rows_that_sometimes_pass(copy):
    Path("rewards.py").write_text(
        "def two_are_open(completions, answer):\n"
        "    return [n % 2 if int(a) < 2 else int(a) % 2 for n, a in enumerate(answer)]\n",
        "utf-8",
    )
    changes = {"reward": ["rewards.py:two_are_open"], "max_steps": 30, "max_completion_length": 1}
    done = run(copy("Curriculum") | changes | {"output_dir": "out"})
    late = [group["row"] for group in done.rollouts if group["step"] >= 15]
    assert sum(row < 2 for row in late) > 2 / 3 * len(late)  # a third, without the edit
    assert done.series("expected_pass_rate")[0] == 0.5


def test_distillation_gives_each_token_the_teachers_log_prob_minus_its_own(copy, teacher, model):
    done = run(copy("Distillation") | {"max_steps": 1, "output_dir": "out"})
    student, master = load(model, "float64").model, load(teacher, "float64").model
    gaps = []
    for group in done.rollouts:
        for ids, logged in zip(group["completion_ids"], group["token_advantages"], strict=True):
            theirs, ours = (helpers.plain_logps(x, group["prompt_ids"], ids) for x in (master, student))
            gaps.append((theirs - ours).detach())
            close(gaps[-1], logged)
    assert done.series("kl_to_teacher") == pytest.approx([-torch.cat(gaps).mean().item()])

    page = write_report("out").read_text("utf-8")
    assert "<b>kl_to_teacher</b>" in page and "Each token has its own advantage" in page
    texts = [text for group in done.rollouts for text in group["completions"]]
    whole = [gap for gap, text in zip(gaps, texts, strict=True) if text.isascii()]  # else tokens are joined
    assert whole and all(f"(advantage {x:+.3g})" in page for x in torch.cat(whole).tolist())


# ---------------------------------------------------------------------------- no edit is skipped

LOSS = "            loss = portion.scale * loss"
BONUS = "            loss = loss - (b.weights[:, None] * entropy).sum()\n"


@pytest.mark.parametrize("more", [{}, {"kernels": "plain"}, {"like": "dr_grpo"}, {"loss_type": "cispo"}])
def test_a_term_that_is_added_to_the_loss_reaches_tied_groups(base, small_limits, more):
    write_copy({LOSS: BONUS + LOSS})
    base |= more | {"reward": [helpers.function("first_prompt_only")]}
    skipping = run(base | {"output_dir": "skipping"})
    skipping.assert_equal_up_to_rounding(run(base | {"output_dir": "all", "skip_tied_groups": False}))
    assert all(skipping.series("grad_norm"))
    assert 1 in skipping.series("frac_reward_zero_std")


ACTING = {
    "epsilon: float = 0.2": "epsilon: float = 0.001",
    "(R.std() + std_epsilon)": "(R.std() + 1)",
    "lengths.sum().clamp(min=1)": "(lengths + 1)",
    "-torch.minimum(ratio * A, ratio.clamp(low, high) * A)": "-ratio * A",
    "rollout.reward = task.reward_of(rollout)": "rollout.reward = task.reward_of(rollout) ** 2",
    "token_weights(batch.loss_mask)": "batch.advantages**2",
    "(1 - step / steps)\n\n    def update": "0.5\n\n    def update",
    "            temperature=self.cfg.temperature,": "            top_k=3,",
    "self.cfg.max_grad_norm or math.inf": "1e-9",
    "betas = (cfg.adam_beta1, cfg.adam_beta2)": "betas = (0.5, 0.5)",
}


@pytest.mark.parametrize("old", ACTING)
def test_an_edit_acts_under_flags(base, old):
    base |= {"num_iterations": 2}
    write_copy({old: ACTING[old]})
    plain = helpers.run(base).weights
    assert (
        max((x - plain[name]).abs().max() for name, x in run(base | {"output_dir": "out"}).weights.items())
        > 1e-4
    )


@pytest.mark.parametrize(
    ("old", "options", "name"),
    [
        ("(R.std() + std_epsilon)", {"scale_rewards": "none"}, "advantages"),
        ("lengths.sum().clamp(min=1)", {"loss_type": "grpo"}, "token_weights"),
        ("-torch.minimum(ratio * A, ratio.clamp(low, high) * A)", {"loss_type": "cispo"}, "grpo_loss"),
        ("token_weights(batch.loss_mask)", {"mask_truncated_completions": True}, "Policy.weigh"),
        ("self.cfg.learning_rate * (1", {"lr_scheduler_type": "cosine"}, "Policy.learning_rate"),
        ("self.reward(self.prompts[rollout.row], completion)", {}, "Task.reward_of"),
        ("WARM_UP_STEPS, cfg.seed))", {}, "main"),
    ],
)
def test_an_edit_that_an_option_would_skip_is_refused(base, old, options, name):
    write_copy({old: f"2 * {old}"})
    with pytest.raises(UserError, match=f"{name} in mine.py is edited"):
        run(base | options | {"output_dir": "out"})


def test_the_digests_are_those_of_the_definitions():
    """If this fails, bring the stand-in in line with your change, and then the digest."""
    assert {name: edits.digest(core, name) for name in edits.DIGESTS} == edits.DIGESTS


def test_an_edited_neighbour_is_never_skipped_in_a_process_that_has_ours():
    write_copy({"hashlib.shake_128": "hashlib.shake_256"}, "sampler.py", of="sampler.py")
    with pytest.raises(UserError, match=r"sampler.py is edited"):
        write_copy({})


@pytest.mark.slow
def test_an_edited_neighbour_runs_and_a_users_own_model_py_does_not(base):
    write_copy({})
    write_copy(
        {"    prefill = prefill or": "    raise SystemExit(7)\n    prefill = prefill or"},
        "sampler.py",
        of="sampler.py",
    )
    Path("model.py").write_text(
        "class Transformer: ...\nclass ModelConfig: ...\nraise SystemExit(8)\n", "utf-8"
    )
    assert helpers.python("mine.py", *helpers.flags(base)).returncode == 7
