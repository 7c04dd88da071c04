"""The tokenizer of a Transformers folder: reading one with its chat format, and converting ours to one."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ValidationError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from niels_gpt.common.console import log
from niels_gpt.data.template_sandbox import TODAY, TemplateError
from niels_gpt.data.tokenizer import SENTINEL_IDS, SPACE_MARK, TextTokenizer
from niels_gpt.formats.hf.chat_template import read_template
from niels_gpt.formats.jinja_template import control_spellings, is_native, is_native_format
from niels_gpt.runtime.chat_format import BOS, CONTROL_NAMES, END_THINK, NATIVE_FORMAT, PAD, THINK, ChatFormat
from niels_gpt.runtime.errors import UserError, read_bytes, read_json_object
from niels_gpt.runtime.tokenizer import encode_text, load_tokenizer
from niels_gpt.runtime.tools import MARKS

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

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{{ start }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A chat model's `eos_token` ends a turn. These ended the documents that it was pretrained on.
DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_UNKNOWN_CHARACTER = "\U00010980"  # a Meroitic hieroglyph, which shows the id that stands for unknown text
_SENTINEL = re.compile(r"<\|[a-z]+_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\|>")
_LOOKS_SPECIAL = re.compile(r"<[|｜].+[|｜]>")  # as DeepSeek's tool markers do, which are not flagged


class TokenizerConfig(BaseModel):
    """What a Transformers folder says about its tokenizer outside `tokenizer.json`."""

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
    def read(cls, folder: Path, default_class: str | None) -> Self:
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
        """Return the tokens that a template knows by name, such as `bos_token`."""
        named = self.model_dump(include=set(_NAMES), exclude_none=True)
        return named | self.extra_special_tokens if isinstance(self.extra_special_tokens, dict) else named

    def special_tokens(self) -> list[str]:
        extra = self.extra_special_tokens if isinstance(self.extra_special_tokens, list) else []
        return [*self.named_tokens().values(), *(self.additional_special_tokens or []), *extra]


def _chat_template(folder: Path, stated: Any) -> Any:
    """Return the default template. If there is another for tools, return one that chooses as Transformers does."""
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


def import_tokenizer(
    folder: Path, config: TokenizerConfig, end_ids: list[int], rows: int | None, enable_thinking: bool | None
) -> tuple[TextTokenizer, list[int]]:
    """Return the tokenizer, and the control ids whose role is new to the model.

    `end_ids` are where the model stops, and `rows` how many ids it has, if that is settled.
    """
    if config.auto_map:
        log("The tokenizer's own code (auto_map) is not run. Its tokenizer.json decides the ids.")
    tokenizer = read_tokenizer_file(folder / "tokenizer.json")
    _apply_llama_settings(tokenizer, config)
    _add_declared_tokens(tokenizer, config, folder)
    beyond = {id_: token.content for id_, token in tokenizer.get_added_tokens_decoder().items() if id_ >= (rows or inf)}
    if beyond and not any(spelling in (config.chat_template or CHATML) for spelling in beyond.values()):
        log(f"The model has no row for {', '.join(beyond.values()):.100}, so that is read as plain text.")
        tokenizer = _demoted(tokenizer, dropped=beyond)  # Gemma 3's small models list a token for images
    ours = _has_sentinels(tokenizer, folder / "tokenizer.json")
    # A config that was left at Transformers' default stops at id 2, even where that is an ordinary token.
    added = tokenizer.get_added_tokens_decoder()
    eos = [token for token in _ids(tokenizer, [config.eos_token]) if token in added]
    end_ids = [token for token in end_ids if token in added] or eos

    chat = _chat_format(tokenizer, config, folder, enable_thinking, end_ids)
    markers = sorted({part for part in chat.affixes if isinstance(part, int)})
    # Base models often ship their chat model's template and eos_token, and give that away by stopping elsewhere.
    untrained = markers if not config.chat_template or (end_ids and chat.stop_id not in end_ids) else []
    native = replace(NATIVE_FORMAT, default_system=chat.default_system, tools=chat.tools)
    # A template does not tell what encloses a document, nor of control ids that it never writes.
    if ours and replace(chat, document_start=native.document_start, control_ids=native.control_ids) == native:
        plain = _respelled(tokenizer.to_str(), {token: CONTROL_NAMES[token] for token in (PAD, *SENTINEL_IDS)})
        return TextTokenizer(plain.to_str(), native), untrained

    special = _special_ids(tokenizer)
    end = next((token for token in _ids(tokenizer, DOCUMENT_ENDS) if token in special), [*end_ids, chat.stop_id][0])
    start = next((token for token in _ids(tokenizer, [config.bos_token]) if token not in markers), end)
    # The format's own tokens stay text in a message. Any other, such as one that a user added, is an ordinary token.
    named = [*config.named_tokens().values(), *DOCUMENT_ENDS]
    spellings = {token: str(tokenizer.id_to_token(token)) for token in special}
    own = [token for token, text in spellings.items() if text in named or text in (config.chat_template or "")]
    within_turns = _ids(tokenizer, [THINK, END_THINK, *(MARKS if chat.tools else ())])
    controls = sorted({*chat.control_ids, *own, *end_ids, start, end} - {*within_turns})
    _make_special(tokenizer, [str(tokenizer.id_to_token(token)) for token in controls])
    tokenizer = _demoted(tokenizer, ordinary={*special} - {*controls})
    chat = replace(chat, document_start=start, document_end=end, control_ids=controls)
    return keeping_text_as_text(tokenizer, chat, folder / "tokenizer.json"), untrained


def read_tokenizer_file(path: Path) -> Tokenizer:
    if not path.is_file():
        raise UserError(f"{path} is missing. Load the tokenizer in Transformers and call save_pretrained to write it.")
    tokenizer = load_tokenizer(read_bytes(path).decode("utf-8-sig"), NATIVE_FORMAT, path)
    tokenizer.encode_special_tokens = False
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    if sorted(tokenizer.get_vocab().values()) != list(range(tokenizer.get_vocab_size())):
        raise UserError(f"{path} has gaps or repeats among its ids. Download it again.")
    return tokenizer


def keeping_text_as_text(tokenizer: Tokenizer, chat: ChatFormat, origin: object) -> TextTokenizer:
    """Return the tokenizer for caches and bundles, in which no text encodes to a control id."""
    spellings = {token: str(tokenizer.id_to_token(token)) for token in chat.control_ids}
    if not isinstance(tokenizer.model, models.BPE):  # BPE reaches a token by merges, and the others by its spelling
        _cut_inside(tokenizer, spellings.values())
    imported = TextTokenizer(tokenizer.to_str(), chat, origin=origin)
    unknown = imported.encode(_UNKNOWN_CHARACTER)
    for token, spelling in spellings.items():
        if token not in unknown and token in imported.encode(f"{spelling}\n{spelling}"):
            raise UserError(f"{origin} cannot write {spelling} as text, so users could forge it. Choose another model.")
    return imported


def _cut_inside(tokenizer: Tokenizer, spellings: Iterable[str]) -> None:
    """Cut after the first character of each spelling that the model could match. Other text keeps its ids."""
    steps = [tokenizer.pre_tokenizer] if tokenizer.pre_tokenizer else []
    words = pre_tokenizers.Sequence(steps).pre_tokenize_str
    whole = [spelling for spelling in spellings if any(spelling in word for word, _ in words(spelling))]
    if pattern := "|".join(f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})" for spelling in whole):
        cut = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, cut])


def _apply_llama_settings(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    """Let a LlamaTokenizer's config decide where a space is prepended. Its `tokenizer.json` is often out of date."""
    sentencepiece = isinstance(tokenizer.model, models.BPE) and tokenizer.model.byte_fallback
    if config.tokenizer_class not in ("LlamaTokenizer", "LlamaTokenizerFast") or not sentencepiece:
        return
    scheme = "never" if config.add_prefix_space is False else "always" if config.legacy else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])


def _add_declared_tokens(tokenizer: Tokenizer, config: TokenizerConfig, folder: Path) -> None:
    listed = sorted(config.added_tokens_decoder.items())
    tokenizer.add_tokens([AddedToken(**declared) for _, declared in listed])  # at once: each call indexes all anew
    for token, declared in listed:
        if tokenizer.token_to_id(declared["content"]) != token:
            raise UserError(
                f"{folder}: tokenizer_config.json gives {declared['content']} the id {token}, "
                "and tokenizer.json does not. Download both again."
            )
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    special = [*config.special_tokens(), *filter(_LOOKS_SPECIAL.fullmatch, added)]
    _make_special(tokenizer, [spelling for spelling in special if tokenizer.token_to_id(spelling) is not None])


def _chat_format(
    tokenizer: Tokenizer, config: TokenizerConfig, folder: Path, thinking: bool | None, end_ids: list[int]
) -> ChatFormat:
    template, variables = config.chat_template, dict[str, Any](config.named_tokens())
    if thinking is not None:
        variables["enable_thinking"] = thinking
        if "enable_thinking" not in (template or ""):
            log("enable_thinking has no effect: this model's chat template has no such switch.")
    if not template:
        log("The model has no chat template, so it gets ChatML. Fine-tuning on chats teaches it to answer.")
        _make_special(tokenizer, CHATML_TOKENS)
        opens_with_bos = tokenizer.encode("a").tokens[:1] == [config.bos_token]
        template, variables = CHATML, {"start": variables["bos_token"] if opens_with_bos else ""}
    try:
        chat = read_template(template, tokenizer, variables, end_ids)
    except TemplateError as error:
        raise UserError(
            f"{folder}: niels-gpt cannot reproduce the chat template, which {error}. "
            "Choose another model, or remove the template from a copy of this one, which then gets ChatML."
        ) from None
    if "strftime_now" in template:
        log(f"The chat template would write today's date. It always gets {TODAY:%d %B %Y} instead.")
    return chat


def _ids(tokenizer: Tokenizer, spellings: Iterable[str | None]) -> list[int]:
    return [token for token in map(tokenizer.token_to_id, filter(None, spellings)) if token is not None]


def _special_ids(tokenizer: Tokenizer) -> list[int]:
    return sorted(token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special)


def _demoted(tokenizer: Tokenizer, ordinary: Collection[int] = (), dropped: Collection[int] = ()) -> Tokenizer:
    """Rebuild the tokenizer without the `dropped` added tokens, and with the `ordinary` ones no longer special."""
    if not (ordinary or dropped):
        return tokenizer
    values = json.loads(tokenizer.to_str())
    kept = [token for token in values["added_tokens"] if token["id"] not in dropped]
    values["added_tokens"] = [token | {"special": False} if token["id"] in ordinary else token for token in kept]
    return Tokenizer.from_str(json.dumps(values))


def _make_special(tokenizer: Tokenizer, spellings: Iterable[str]) -> None:
    """Flag these tokens as special, so that they stay text when a user types them. A new one gets the next id."""
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    tokens = [added.get(spelling) or AddedToken(spelling, normalized=False) for spelling in spellings]
    for token in tokens:
        token.special = True
    tokenizer.add_special_tokens(tokens)


def exported_tokenizer(tokenizer: TextTokenizer) -> Tokenizer:
    """Return a tokenizer that reads each control id from its spelling in a rendered template."""
    spellings = control_spellings(tokenizer)
    if is_native(tokenizer):
        spellings = {token: spellings[token] for token in (PAD, *SENTINEL_IDS)}
        exported = _respelled(tokenizer.definition, spellings)
        exported.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in spellings.values()])
    else:
        exported = Tokenizer.from_str(tokenizer.definition)
    if is_native_format(tokenizer.chat_format):  # plain text opens as a pretraining document does
        exported.post_processor = processors.TemplateProcessing(
            single=["start", "$A"],
            pair=["start", "$A", "start", "$B"],
            special_tokens=[{"id": "start", "ids": [BOS], "tokens": [spellings[BOS]]}],
        )
    _check_spellings(exported, spellings, "The exported tokenizer")
    return exported


def _has_sentinels(tokenizer: Tokenizer, origin: object) -> bool:
    """Tell whether `exported_tokenizer` made this from one of our own, and no token was added since."""
    spellings = {token: str(tokenizer.id_to_token(token)) for token in SENTINEL_IDS}
    sentinels = {token: text for token, text in spellings.items() if _SENTINEL.fullmatch(text)}
    _check_spellings(tokenizer, sentinels, origin)
    return sentinels == spellings and tokenizer.get_added_tokens_decoder().keys() - {PAD} == spellings.keys()


def _check_spellings(tokenizer: Tokenizer, spellings: dict[int, str], origin: object) -> None:
    """Refuse a control token that would be read as text, which would silently garble every chat."""
    for token, spelling in spellings.items():
        if encode_text(tokenizer, spelling) != [token] or token not in tokenizer.get_added_tokens_decoder():
            raise UserError(f"{origin}: {spelling} does not encode to its single id {token}. Use a bundle instead.")


def _respelled(definition: str, spellings: dict[int, str]) -> Tokenizer:
    values = json.loads(definition) | {"added_tokens": [], "post_processor": None}
    model = values["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[spellings.get(token, text), score] for token, (text, score) in enumerate(model["vocab"])]
    else:
        model["vocab"] = {spellings.get(token, text): token for text, token in model["vocab"].items()}
    return Tokenizer.from_str(json.dumps(values))
