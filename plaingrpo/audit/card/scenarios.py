"""What a trainer is asked to do. Each scenario changes one thing, so one that fails points to the fault."""

import json
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from plaingrpo import Values
from plaingrpo.audit.catalogue import ROUNDED_TIE
from plaingrpo.core import word_tokenizer
from plaingrpo.model import Transformer, read_config

EOS = "<eos>"
PAD = "<pad>"
CHARACTERS = string.digits + string.ascii_letters + string.punctuation  # each is a token
TOKENIZER = word_tokenizer(list(CHARACTERS), special=[EOS, PAD])
EOS_ID = 0
PAD_ID = 1
_SPECIAL = 3  # the tokenizer puts <unk> after those two

_OPTIONS = {
    "num_generations": 5,
    "per_device_train_batch_size": 15,  # an odd number, so that a trainer that adds padding rows does so
    "gradient_accumulation_steps": 1,
    "max_steps": 3,
    "max_completion_length": 24,
    "temperature": 1.0,
    "learning_rate": 0.06,  # so high that one update changes what the model draws
    "beta": 0.0,
    "num_iterations": 1,
}


@dataclass(frozen=True)
class Job:
    """What `train` is given."""

    model: Path  # a tiny Hugging Face folder
    output_dir: Path  # an empty folder
    prompts: list[str]
    eval_prompts: list[str]  # empty, unless the trainer is to evaluate after each update
    reward: Callable[[str, str], float | None]  # from a prompt and its completion
    options: Values  # under TRL's names
    resume_after: int | None  # the update after which to stop, and resume


@dataclass(frozen=True)
class Scenario:
    """How a job differs from the plain one."""

    changes: Values = field(default_factory=dict)  # to the options
    pad_id: int = PAD_ID
    in_prompt: str = ""
    stop_weight: float = 1.05  # in the output layer: about one token in eight is then EOS
    may_be_empty: bool = False
    has_unscored: bool = False
    tie: float | None = None  # the reward of every completion in a batch's first group
    reward_scale: float = 1.0
    dropout: float = 0.0
    evaluates: bool = False
    resume_after: int | None = None
    # Better ids for faults that the plain scenario is free of, and so come from this one's change.
    blames: dict[str, str] = field(default_factory=dict)

    @property
    def options(self) -> Values:
        return _OPTIONS | self.changes

    def prompts(self, start: str) -> list[str]:
        """They have several lengths, so that a batch of them needs padding."""
        return [
            f"{start}{self.in_prompt}{letter * (1 + n % 6)}=" for n, letter in enumerate(string.ascii_letters)
        ]


def _micro_batches(size: int, count: int) -> Scenario:
    changes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}
    return Scenario(
        changes,
        blames=dict.fromkeys(
            ["objective=changes", "objective=unnamed", "gradient=clipped", "factor"], "objective=accumulation"
        ),
    )


_SIGNS_OF_DROPOUT = ["logps=unnamed", "sampler=temperature", "sampler=context", "sampler=unnamed"]
PLAIN = "plain"
SINGLY = "micro-batches of 1"
SCENARIOS = {
    PLAIN: Scenario(),
    SINGLY: _micro_batches(1, 15),
    "micro-batches of 5": _micro_batches(5, 3),
    "a large batch": Scenario(
        {"per_device_train_batch_size": 45}, stop_weight=0.85
    ),  # many draws show a sampler's small faults
    "temperature": Scenario({"temperature": 2.0}),
    "pad is EOS": Scenario(pad_id=EOS_ID),
    "EOS in a prompt": Scenario(pad_id=EOS_ID, in_prompt=EOS),
    "empty completions": Scenario(may_be_empty=True),
    "cut-off completions": Scenario(stop_weight=0.5),
    "unscored completions": Scenario(has_unscored=True),
    "tied groups": Scenario(tie=0.5),
    "a tie that rounds": Scenario({"max_steps": 1}, tie=0.83, blames={"objective=unnamed": ROUNDED_TIE}),
    "small rewards": Scenario(reward_scale=1e-4),  # only here does the std's epsilon show
    "dropout": Scenario(dropout=0.5, blames=dict.fromkeys(_SIGNS_OF_DROPOUT, "logps=dropout")),
    "evaluation": Scenario(evaluates=True),
    "resume": Scenario(resume_after=1),
    "reuse with KL": Scenario({"num_iterations": 2, "max_steps": 4, "beta": 0.1}),
}

# Some trainers read config.json themselves, and need keys for which transformers has a default.
_CONFIG = {
    "vocab_size": TOKENIZER.get_vocab_size(),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "bos_token_id": None,
    "eos_token_id": EOS_ID,
}


@torch.no_grad()
def make_model(scenario: Scenario, architecture: str) -> Transformer:
    """A random model that draws EOS often, but no other special token."""
    config = _CONFIG | {
        "model_type": architecture,
        "architectures": [f"{architecture.title()}ForCausalLM"],
        "attention_dropout": scenario.dropout,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": EOS,
        "pad_token": TOKENIZER.id_to_token(scenario.pad_id),
        "chat_template": "{{ messages[-1]['content'] }}",
    }
    model = Transformer(read_config(config))
    generator = torch.Generator().manual_seed(0)
    for p in model.parameters():  # no two are equal, so the trainer's can be told by their values
        p.normal_(mean=0.7 if p.dim() == 1 else 0, std=0.25, generator=generator)
    model.files = {
        "config.json": json.dumps(config).encode(),
        "tokenizer_config.json": json.dumps(tokenizer_config).encode(),
        "tokenizer.json": TOKENIZER.to_str().encode(),
    }

    for p in model.get_submodule("layers.0.self_attn").parameters():
        p.mul_(2)  # so that the whole context counts, and not only the last token

    # Two hidden units pass the block untouched. Unit 0 is always on, and unit 1 marks a prompt's end.
    for p in model.layers.parameters():
        p[:2] = 0
    model.norm.weight[:2] = 0.7
    embedding = model.embed_tokens.weight
    embedding *= 6
    embedding[:, 0] = 12
    embedding[:, 1] = 0
    embedding[TOKENIZER.token_to_id("="), 1] = 0 if scenario.may_be_empty else 8
    head = model.lm_head.weight
    head[:, :2] = 0
    head[:_SPECIAL] = 0
    head[:_SPECIAL, 0] = -30
    head[EOS_ID, 0] = scenario.stop_weight
    head[EOS_ID, 1] = -5
    head *= scenario.options["temperature"]  # so that the temperature leaves the distribution as it is
    return model
