"""Loads a model's tokenizer as its files describe it.

transformers rebuilds the pipeline from the name of a class, which can give other ids than tokenizer.json, and takes a
second to import. It is asked only for what the files leave open.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from .errors import Refusal, one_line, require
from .text import read_text
from .values import Json

PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


def read_object(path: Path) -> Json:
    """Empty if there is no such file."""
    try:
        value = json.loads(read_text(path)) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON: {one_line(error)}") from error
    if not isinstance(value, dict):
        raise Refusal(f"{path} must hold a JSON object")
    return value


def added_token(entry: Any, special: bool) -> Any:
    fields = entry if isinstance(entry, dict) else {"content": entry}
    flags = {key: fields[key] for key in ("single_word", "lstrip", "rstrip", "normalized", "special") if key in fields}
    return AddedToken(fields["content"], **({"special": special, "normalized": not special} | flags))


def named_tokens(config: Json) -> Json:
    """The entries that name a special token, such as eos_token, or a list of them."""
    extra = config.get("extra_special_tokens")
    entries = config | (extra if isinstance(extra, dict) else {})
    return {
        key: value
        for key, value in entries.items()
        if (key.endswith("_token") and value and isinstance(value, str | dict))
        or (key in TOKEN_LISTS and isinstance(value, list))
    }


def by_transformers(folder: Path) -> Any:
    require("transformers")
    if not (folder / "tokenizer.json").is_file():
        if (folder / "tekken.json").is_file():
            from transformers.integrations import mistral

            convert: Any = mistral.convert_tekken_tokenizer  # type: ignore[attr-defined]
            converted = convert(str(folder / "tekken.json"))
            converted.add_bos_token = True  # The file has no such setting, and Mistral's models always get one.
            return converted
        if any(folder.glob("*.model")):
            require("sentencepiece")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def from_json(folder: Path, config: Json) -> tuple[Any, Json]:
    backend = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    named = named_tokens(config)
    if config.get("tokenizer_class") not in PLAIN_CLASSES and not {"bos_token", "eos_token"} <= set(config):
        with suppress(Exception):  # A class has defaults for these, unless it exists only in the folder's code.
            defaults = named_tokens(by_transformers(folder).special_tokens_map)
            known = {key: token for key, token in defaults.items() if backend.token_to_id(str(token)) is not None}
            named = known | named

    # The configs may add tokens that tokenizer.json does not have.
    listed = {int(i): entry for i, entry in (config.get("added_tokens_decoder") or {}).items()}
    listed = listed or {i: content for content, i in read_object(folder / "added_tokens.json").items()}
    wanted = [added_token(listed[i], special=False) for i in sorted(listed)]
    for value in named.values():
        wanted += [added_token(entry, special=True) for entry in (value if isinstance(value, list) else [value])]
    had = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in wanted:
        if token.content not in had:
            had.add(token.content)
            backend.add_tokens([token])
    return backend, named


def load(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The tokenizer, and its special tokens by name as text."""
    config = read_object(folder / "tokenizer_config.json")
    older = read_object(folder / "special_tokens_map.json")
    config = older | config if "added_tokens_decoder" in config else config | older  # As transformers ranks them.
    try:
        if (folder / "tokenizer.json").is_file():
            backend, named = from_json(folder, config)
        else:
            converted = by_transformers(folder)
            if not hasattr(converted, "backend_tokenizer"):
                raise Refusal(f"the tokenizer in {folder} cannot locate its tokens in the text; add its tokenizer.json")
            backend, named = converted.backend_tokenizer, named_tokens(converted.special_tokens_map)
    except Refusal:
        raise
    except Exception as error:
        reason = one_line(error)
        if "trust_remote_code" in reason:
            reason = "it needs code from the model's folder, which is never run; give rows of input_ids instead"
        raise Refusal(f"cannot load the tokenizer in {folder}: {reason}") from error
    backend.no_truncation()  # Some tokenizer.json files were saved with these on.
    backend.no_padding()

    def text_of(entry: Any) -> Any:
        if isinstance(entry, list):
            return [text_of(one) for one in entry]
        return entry["content"] if isinstance(entry, dict) else entry

    return backend, {key: text_of(entry) for key, entry in named.items()}


def stop_ids(folder: Path) -> Any:
    """One id or a list. The model's config decides where the generation config does not."""
    if (ids := read_object(folder / "generation_config.json").get("eos_token_id")) is not None:
        return ids
    config = read_object(folder / "config.json")
    inner = config.get("text_config")  # Of a model that also sees.
    ids = config.get("eos_token_id")
    return inner.get("eos_token_id") if ids is None and isinstance(inner, dict) else ids


def chat_templates(folder: Path) -> dict[str, str]:
    """By name. Most models have only "default"."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if given := read_object(folder / name).get("chat_template"):
            try:
                if isinstance(given, list):
                    return {entry["name"]: entry["template"] for entry in given}
                return {"default": given} if isinstance(given, str) else dict(given)
            except (LookupError, TypeError) as error:
                raise Refusal(f"the chat_template in {folder / name} is not a template; mend it") from error
    return {}
