"""What a Transformers folder says about its tokenizer outside `tokenizer.json`."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ValidationError

from niels_gpt.runtime.errors import UserError, read_json_object

TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
# What Transformers' classes take for those where the files are silent.
_CLASS_DEFAULTS = {
    "LlamaTokenizer": ("<s>", "</s>", "<unk>"),
    "CodeLlamaTokenizer": ("<s>", "</s>", "<unk>"),
    "GemmaTokenizer": ("<bos>", "<eos>", "<unk>", "<pad>"),
    "GPT2Tokenizer": ("<|endoftext|>",) * 3,
    "GPTNeoXTokenizer": ("<|endoftext|>",) * 3 + ("<|padding|>",),
    "Qwen2Tokenizer": (None,) + ("<|endoftext|>",) * 3,
}

Spelling = Annotated[str, BeforeValidator(lambda value: value.get("content") if isinstance(value, dict) else value)]


class TokenizerConfig(BaseModel):
    tokenizer_class: str | None = None
    auto_map: Any = None
    legacy: bool | None = None
    add_prefix_space: bool | None = None
    chat_template: str | None = None
    added_tokens_decoder: dict[int, dict[str, Any]] = {}  # the arguments of an AddedToken
    additional_special_tokens: list[Spelling] | None = None
    extra_special_tokens: list[Spelling] | dict[str, Spelling] | None = None
    bos_token: Spelling | None = None
    eos_token: Spelling | None = None
    unk_token: Spelling | None = None
    pad_token: Spelling | None = None

    @classmethod
    def read(cls, folder: Path, default_class: str | None = None) -> Self:
        files = [folder / "special_tokens_map.json", folder / "tokenizer_config.json"]
        older, values = (read_json_object(file) if file.exists() else {} for file in files)
        # As in Transformers, the older file counts only where the newer one does not list the added tokens.
        values = values if "added_tokens_decoder" in values else values | older
        kind = str(values.get("tokenizer_class") or default_class).removesuffix("Fast")
        values = dict(zip(_NAMES, _CLASS_DEFAULTS.get(kind, ()), strict=False)) | values
        values["chat_template"] = _chat_template(folder, values.get("chat_template"))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{files[1]}: {first['loc'][0]} is not valid ({first['msg']}). Mend it.") from None

    def named_tokens(self) -> dict[str, str]:
        """The tokens that a template knows by name."""
        named = self.model_dump(include=set(_NAMES), exclude_none=True)
        return named | self.extra_special_tokens if isinstance(self.extra_special_tokens, dict) else named

    def special_tokens(self) -> list[str]:
        extra = self.extra_special_tokens if isinstance(self.extra_special_tokens, list) else []
        return [*self.named_tokens().values(), *(self.additional_special_tokens or []), *extra]


def _chat_template(folder: Path, stated: Any) -> Any:
    """The default template. Where there is another for chats with tools, one that chooses as Transformers does."""
    if (folder / TEMPLATE_FILE).is_file():
        files = {"default": folder / TEMPLATE_FILE, "tool_use": folder / TOOL_TEMPLATE_FILE}
        named = {name: file.read_text("utf-8") for name, file in files.items() if file.is_file()}
    elif isinstance(stated, list):
        named = {entry["name"]: entry["template"] for entry in stated}
    else:
        return stated
    if not {"default", "tool_use"} <= named.keys():
        return named.get("default", stated)
    # Jinja drops the line break that ends a template, and one that follows a tag.
    with_tools, default = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + default + "{% endif %}"
