"""Tiny models, data files and ways to run the trainer."""

import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import SkipTest, mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from plaingrpo.__main__ import run_command
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.source import Source
from plaingrpo.data.loader import Loader
from plaingrpo.fast.twins import build
from plaingrpo.grpo import Config, config_of, train
from plaingrpo.model import ModelConfig
from plaingrpo.models.hub import open_source
from plaingrpo.models.saving import model_tensors, write_model_files
from plaingrpo.models.weights import load_model

ROOT = Path(__file__).resolve().parent.parent
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
BOS, END, IMAGE = 0, 2, 3
VOCABULARY = len(SPECIAL) + 256
STOP_IDS = [END, *range(200, VOCABULARY)]  # many, so that a random model's completions differ in length
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TIMINGS = ("time", "per_second")
_names = itertools.count()


def tokenizer(bos=False):
    """One token for each byte."""
    words = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    if bos:
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return made


def write_model(folder, vision=False, bos=False, template=TEMPLATE, files=None, **changes):
    size = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = size | {"model_type": "llama", "vocab_size": VOCABULARY, "num_key_value_heads": 2}
    config |= {"initializer_range": 0.2, "pad_token_id": END, "eos_token_id": END, "bos_token_id": BOS}
    config |= changes
    named = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "bos_token": "<s>"}
    contents = {
        "config.json": config | {"architectures": ["LlamaForCausalLM"]},
        "generation_config.json": {"eos_token_id": STOP_IDS},
        "tokenizer_config.json": named
        | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template},
    }
    if vision:
        contents["config.json"] = {
            "model_type": "idefics3",
            "architectures": ["Idefics3ForConditionalGeneration"],
            "text_config": config,
            "vision_config": size | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4},
            "image_token_id": IMAGE,
            "pad_token_id": END,
            "scale_factor": 2,
            "initializer_range": 0.2,
        }
        contents["chat_template.jinja"] = template
        contents["processor_config.json"] = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
        contents["preprocessor_config.json"] = {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        }
    contents |= {"tokenizer.json": tokenizer(bos).to_str()} | (files or {})
    encoded = {name: (x if isinstance(x, str) else json.dumps(x)).encode() for name, x in contents.items()}
    source = Source("test", encoded)
    made = load_model(source, torch.float32, torch.device("cpu"))
    write_model_files(made, Chat(source).with_stop_ids([]), Path(folder))
    save_file(model_tensors(made, merged=False), Path(folder, "model.safetensors"), {"format": "pt"})
    return Path(folder).absolute()


@contextmanager
def padding_idx(token=END):
    def with_padding_idx(*arguments):
        made = build(*arguments)
        made.embed_tokens.padding_idx = token
        return made

    with mock.patch("plaingrpo.fast.twins.build", with_padding_idx):
        yield


def open_model(folder, dtype=torch.float64):
    return load_model(open_source(str(folder)), dtype, torch.device("cpu"))


def transformer(seed=0, dtype=torch.float64, twins=False, **changes):
    """Every weight is random, norms and biases too."""
    sizes = {"vocab_size": 17, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
    made = build(ModelConfig(**sizes | changes), twins)
    generator = torch.Generator().manual_seed(seed)
    for p in made.parameters():
        p.detach().copy_(0.3 * torch.randn(p.shape, generator=generator) + (p.dim() == 1))
    return made.to(dtype)


def table_model(probabilities):
    """Row i of the table is the distribution of the token that follows token i."""
    logits = torch.tensor(probabilities, dtype=torch.float64).log()
    V = len(logits)
    made = transformer(vocab_size=V, hidden_size=V, num_hidden_layers=1, rms_norm_eps=0.0)
    for p in made.layers.parameters():
        p.detach().zero_()
    made.embed_tokens.weight.detach().copy_(torch.eye(V))
    made.norm.weight.detach().fill_(V**-0.5)
    made.lm_head.weight.detach().copy_(logits.T)
    return made


def plain_logps(model, prompt, completion, temperature=1.0, **images):
    """The simplest way: one sequence, no cache, and all of its logits."""
    logits = model.lm_head(model(torch.tensor([prompt + completion]), **images))[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(completion)), completion]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def close(actual, expected, tolerance=1e-10, equal_nan=False):
    if isinstance(actual, torch.Tensor) and not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=equal_nan)


def noise_image(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def function(name):
    return f"{Path(__file__).with_name('functions.py')}:{name}"


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return str(name)


def load_data(model, name, **options):
    source = open_source(str(model))
    cfg = Config(**{"max_completion_length": 8} | options)
    chat = Chat(source, cfg.chat_template_kwargs, bare=cfg.system_prompt == "")
    return Loader(cfg, chat).file(str(name))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


class Folder:
    """What a run left."""

    def __init__(self, path):
        self.path = Path(path)

    @property
    def weights(self):
        return load_file(self.path / "final/model.safetensors")

    @property
    def rollouts(self):
        return lines(self.path / "rollouts.jsonl")

    def records(self, mode=None):
        """Without their timings."""
        records = [r for r in lines(self.path / "metrics.jsonl") if mode in (None, r["mode"])]
        return [{name: x for name, x in r.items() if not name.endswith(_TIMINGS)} for r in records]

    def series(self, name):
        return [record[name] for record in self.records() if name in record]

    def assert_identical(self, other):
        close(self.weights, other.weights, 0)
        assert self.records() == other.records()
        assert self.rollouts == other.rollouts

    def assert_equal_up_to_rounding(self, other):
        close(self.weights, other.weights)
        assert_near(self.records(), other.records())
        assert_near(self.rollouts, other.rollouts)


def assert_near(actual, expected, where=""):
    """JSON values, with numbers to 1e-10."""
    if isinstance(expected, (dict, list)):
        assert len(actual) == len(expected), where
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_near(actual[key], expected[key], f"{where}/{key}")
    else:
        near = isinstance(expected, float) and actual is not None and abs(actual - expected) <= 1e-10
        assert near or actual == expected, f"{where}: {actual} is not {expected}"


def run(options, **changes):
    """Train in this process. Callables go to `train`, and the rest to `Config`."""
    options = {"output_dir": f"run{next(_names)}"} | options | changes
    functions = {name: x for name, x in options.items() if callable(x[0] if type(x) is list else x)}
    list(train(Config(**{name: x for name, x in options.items() if name not in functions}), **functions))
    return Folder(options["output_dir"])


def write_copy(changes, name="mine.py", of="grpo.py"):
    """A copy of one of the four files, with each text replaced. For grpo.py, it returns the copy's Config."""
    source = (ROOT / of).read_text("utf-8")
    for old, new in changes.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(name).write_text(source, "utf-8")
    return config_of(name) if of == "grpo.py" else None


def run_copy(options, stop_at=None):
    """Train with mine.py, and leave the loop at the first record of step `stop_at`."""
    for record in train(config_of("mine.py")(**options)):
        if record["step"] == stop_at:
            break
    return Folder(options["output_dir"])


def flags(options):
    lists = {name: x if isinstance(x, list) else [x] for name, x in options.items() if x is not None}
    return [str(word) for name, values in lists.items() for word in (f"--{name}", *values)]


def command(*words):
    """The exit status of `python grpo.py`, run in this process."""
    try:
        run_command([str(word) for word in words])
    except SystemExit as stop:
        return stop.code
    return 0


def python(*arguments, timeout=240, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, timeout=timeout)


def _child(folder, environment, target, arguments):
    from plaingrpo.report import one_run

    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or under nohup the tests of that signal would fail
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    one_run.write_or_warn = lambda folder: None
    target(*arguments)


def require_posix():
    """Skips the test that calls it, or at a file's top level all of its tests."""
    if os.name != "posix":
        raise SkipTest("it needs POSIX: signals, fork or a shell")


def require_fsdp():
    if torch.__version__ < "2.8":
        raise SkipTest("--fsdp refuses an older torch")


def start(target, *arguments, **environment):
    """A new process, forked from one that has imported torch already."""
    require_posix()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["plaingrpo.grpo", "torch._dynamo"])
    environment = {name: str(value) for name, value in environment.items()}
    process = context.Process(target=_child, args=(Path.cwd(), environment, target, arguments), daemon=True)
    process.start()
    return process


def finish(process):
    process.join(120)
    process.kill()
    return process.exitcode


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(n, target, *arguments):
    """What torchrun does, on loopback and without its start-up time."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": n}
    shared["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    return [start(target, *arguments, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(n)]


def run_on_ranks(n, options, **changes):
    options = {"output_dir": f"run{next(_names)}"} | options | changes
    assert [finish(process) for process in start_ranks(n, run, options)] == [0] * n
    return Folder(options["output_dir"])


def run_page(name):
    """Run a docs page's `sh` blocks in order, as in a clone. Returns what each printed."""
    require_posix()
    Path("grpo.py").symlink_to(ROOT / "grpo.py")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": path,
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    environment["PET_MASTER_PORT"], outputs = str(free_port()), []
    for block in re.findall(
        r"^```sh\n(.*?)^```", (ROOT / "docs" / name).read_text("utf-8"), re.MULTILINE | re.DOTALL
    ):
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", block], capture_output=True, encoding="utf-8", env=environment
        )
        assert done.returncode == 0, f"{block}\n{done.stdout}\n{done.stderr}"
        print(done.stdout)
        outputs.append(done.stdout)
    return outputs


def answers_of(data):
    return [problem.answer for problem in data]
