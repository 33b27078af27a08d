"""Downloads from the hub: data files only, never code or pickles."""

import glob
import json
import time
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, snapshot_download
from tqdm.auto import tqdm

from .errors import Notify, Refusal, one_line

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "audio_tokenizer_config.json",
]
# Publishers ask that these go with every model that is derived from theirs.
TERMS = [
    "*" + "".join(f"[{letter}{letter.upper()}]" if letter.isalpha() else "?" for letter in word) + ending
    for word in ("license", "licence", "notice", "notices", "use policy", "usage policy", "copying")
    for ending in ("", "*.md", "*.txt", "*.pdf", "-*", "_*")
]
CODE = ["*.py", "*.bin", "*.pt", "*.pth", "*.pkl"]
SECONDS_BETWEEN_NOTES = 5


def fetch(
    name: str, revision: str | None, patterns: list[str], subject: str, notify: Notify, kind: str = "model"
) -> Path:
    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.noted = time.monotonic()
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.unit == "B" and self.total and time.monotonic() - self.noted >= SECONDS_BETWEEN_NOTES:
                self.noted = time.monotonic()
                notify(f"downloading {name}: {self.n / 2**20:.0f} of {self.total / 2**20:.0f} MiB")

    try:
        return Path(
            snapshot_download(
                name, repo_type=kind, revision=revision, allow_patterns=patterns, ignore_patterns=CODE, tqdm_class=Bar
            )
        )
    except errors.GatedRepoError as error:
        raise Refusal(f"{name} is gated; accept its terms on its page on the hub, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise Refusal(f"{name} has no branch, tag or commit {revision!r}; check the revision") from error
    except errors.RepositoryNotFoundError as error:
        raise Refusal(f"{name} is neither a folder nor a {kind} on the hub; if it is private, set HF_TOKEN") from error
    except Exception as error:
        raise Refusal(f"{subject} cannot be downloaded: {one_line(error)}") from error


def is_in_reach(data_set: str, commit: str) -> bool:
    """If not, `fetch` has answered from the cache."""
    try:
        HfApi().dataset_info(data_set, revision=commit, timeout=30)
    except Exception:
        return False
    return True


def weight_files(folder: Path) -> list[str]:
    """Those that transformers takes, because some repositories hold their weights a second time under other names."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    try:
        names = {str(name) for name in json.loads((folder / INDEX).read_bytes())["weight_map"].values()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(f"{folder / INDEX} has no readable weight_map") from error
    for name in names:
        if "/" in name or not name.endswith(".safetensors"):
            raise Refusal(f"{folder / INDEX} names {name!r}, which is not a safetensors file beside it")
    return sorted(names)


def download(name: str, revision: str | None, with_weights: bool, notify: Notify) -> Path:
    """The snapshot's folder, whose name is the commit."""
    subject = f"{name} is not a folder, and" + (f" its revision {revision!r}" if revision else "")
    folder = fetch(name, revision, SMALL_FILES + TERMS + [INDEX] * with_weights, subject, notify)
    if not (folder / "config.json").exists():
        raise Refusal(f"{name} has no config.json; name a model in transformers' format, not GGUF or an adapter")
    if with_weights and (folder / INDEX).exists() and not (folder / SINGLE).exists():
        fetch(name, folder.name, [SINGLE], f"the weights of {name}", notify)  # It comes first, if there is one.
    files = weight_files(folder) if with_weights else []
    if all((folder / file).exists() for file in files):
        return folder
    notify(f"downloading the weights of {name}")
    fetch(name, folder.name, [glob.escape(file) for file in files], f"the weights of {name}", notify)
    for file in files:
        if not (folder / file).exists():  # Without a connection, the hub's client may answer from its cache.
            raise Refusal(
                f"the weights of {name} cannot be downloaded: it has no {file}, or the hub is out of reach; "
                "pickled weights are never loaded, so convert those to safetensors"
            )
    return folder
