"""A model's Chat under a run's options."""

from datetime import date
from pathlib import Path

from plaingrpo import UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.source import Source
from plaingrpo.config import Config


def _with_template(source: Source, cfg: Config) -> Source:
    """With the template that the options give, if any, in place of the model's own."""
    name = cfg.chat_template_path
    if cfg.chat_template:
        if "messages" not in cfg.chat_template or "{" not in cfg.chat_template:
            raise UserError(
                "--chat_template takes the text of a jinja template, which reads `messages`. Give a file "
                "to --chat_template_path."
            )
        return source.with_template(cfg.chat_template.encode())
    if not name:
        return source
    try:
        text = Path(name).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"--chat_template_path {name} must be a file in UTF-8: {error}") from error
    if "messages" not in text or name.endswith(".json"):
        raise UserError(
            f"--chat_template_path {name} must hold only a jinja template, which reads `messages`"
        )
    return source.with_template(text.encode())


def chat_for(source: Source, cfg: Config) -> Chat:
    return under_options(Chat(_with_template(source, cfg)), cfg)


def under_options(chat: Chat, cfg: Config) -> Chat:
    """A new Chat, which obeys these options. Where they are silent, it is like the given one."""
    source = _with_template(chat.source, cfg)
    if not chat.processor and (cfg.image_splitting or cfg.train_vision_tower):
        raise UserError(f"--image_splitting and --train_vision_tower need a vision model, not {source.name}")
    variables = chat.variables | (cfg.chat_template_kwargs or {})
    bare = chat.template.is_bare if cfg.system_prompt is None else cfg.system_prompt == ""
    splitting = cfg.image_splitting or (chat.processor is not None and chat.processor.splitting)
    day = date.fromisoformat(cfg.chat_template_date) if cfg.chat_template_date else chat.date
    return Chat(source, variables, bare, splitting).with_date(day)
