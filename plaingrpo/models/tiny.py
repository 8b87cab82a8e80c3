"""The tiny models of the offline tasks and the labs, made in memory."""

import json

from tokenizers import Tokenizer

from plaingrpo import Json, UserError
from plaingrpo.chat.source import Source
from plaingrpo.config import Config
from plaingrpo.core import word_tokenizer
from plaingrpo.model import write_config
from plaingrpo.tasks.built_in import Tiny, task_of

_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}"
)
_IMAGE_SIDE = 32  # pixels: one tile of 4 × 4 patches, which becomes one token
_PATCH_SIDE = 8
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_HEADS = 4  # of a lab's model


def tiny_source(cfg: Config) -> Source:
    """The files of the tiny model in grpo.py, with the task's words as its tokens."""
    task = task_of(cfg)
    if not isinstance(task, Tiny):
        raise UserError("name a --model to train, such as HuggingFaceTB/SmolLM2-135M-Instruct or a folder")
    tokenizer = task.tokenizer()
    model = cfg.program.module.tiny_model(tokenizer.get_vocab_size(), cfg.seed)
    size = {name: getattr(model.config, name) for name in _SIZES}
    files = _files(tokenizer, size, task.has_vision)
    files["chat_template.jinja"] = _TEMPLATE.encode()
    source = Source(f"the {cfg.task} task's model", files, is_built_in=True)
    if cfg.task == "sort" and source.decoder != model.config:  # the program has changed more than its sizes
        files["config.json"] = json.dumps(source.config | write_config(model, {})).encode()
    return source


def character_model(characters: str, hidden_size: int = 32, layers: int = 1) -> Source:
    """The files of a model for plain text, whose tokens are these characters and `=`."""
    tokenizer = word_tokenizer(list(dict.fromkeys("=" + characters)), ["<eos>"])
    sizes = (hidden_size, 2 * hidden_size, layers, _HEADS)
    return Source("the lab's model", _files(tokenizer, dict(zip(_SIZES, sizes, strict=True))))


def _files(tokenizer: Tokenizer, size: dict[str, int], has_vision: bool = False) -> dict[str, bytes]:
    """Stored runs hold a digest of these, so their bytes must not change."""
    common = {"initializer_range": 0.05, "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    decoder = {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), **size, **common}
    files: Json = {
        "config.json": {**decoder, "architectures": ["LlamaForCausalLM"]},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<eos>",
            "pad_token": "<eos>",
        },
    }
    if has_vision:
        tower = {**size, "num_hidden_layers": 1, "image_size": _IMAGE_SIDE, "patch_size": _PATCH_SIDE}
        files["config.json"] = {
            **common,
            "model_type": "idefics3",
            "text_config": decoder,
            "vision_config": tower,
            "image_token_id": tokenizer.token_to_id("<image>"),
            "scale_factor": _IMAGE_SIDE // _PATCH_SIDE,
        }
        files["processor_config.json"] = {"processor_class": "Idefics3Processor", "image_seq_len": 1}
        files["preprocessor_config.json"] = {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": _IMAGE_SIDE},
            "max_image_size": {"longest_edge": _IMAGE_SIDE},
        }
    encoded = {name: json.dumps(content).encode() for name, content in files.items()}
    encoded["tokenizer.json"] = tokenizer.to_str().encode()
    return encoded
