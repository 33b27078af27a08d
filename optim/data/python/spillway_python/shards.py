"""Finds the files of one split of a folder or a hub data set. The datasets package decides which those are."""

import glob
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .errors import Notify, Refusal, one_line, require
from .files import COLUMNAR, JSON, SEPARATED, format_of

Splits = dict[str, list[Path]]

ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)\b.*|(dataset_infos?|config)\.json|.*\.(md|ya?ml)", re.I
)
SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|val(id|idation)?|dev|test(ing)?|eval(uation)?)(?![a-z])|^data/.*-of-")


class Choice(NamedTuple):
    name: str
    for_evaluation: bool
    split: str | None
    config: str | None
    revision: str | None


def datasets_package() -> Any:
    """Importing it takes seconds, so a plain folder of shards does without."""
    require("datasets")
    import datasets  # type: ignore[import-untyped]

    return datasets


def in_order(paths: list[Path]) -> list[Path]:
    """Shard 2 comes before shard 10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits.group().zfill(20), str(path)))


def is_data(path: Path) -> bool:
    return format_of(path) in (*JSON, *SEPARATED, *COLUMNAR, ".txt")


def has_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"^configs:", card.read_bytes(), re.MULTILINE))


def resolve(folder: Path, patterns: Any) -> Splits:
    """Without patterns, by the files' names. A split may have no files here, as in the hub's cache."""
    data_files = datasets_package().data_files
    base = str(folder.absolute())
    splits: Splits = {}
    for split, listed in data_files.sanitize_patterns(patterns or data_files.get_data_patterns(base)).items():
        with suppress(FileNotFoundError):
            files = data_files.DataFilesList.from_patterns(listed, base)
            splits[str(split)] = [Path(file) for file in files if is_data(Path(file))]
    return splits


def splits_by_card(folder: Path, name: str | None) -> Splits:
    from huggingface_hub import DatasetCard

    configs = {entry["config_name"]: entry for entry in DatasetCard.load(folder / "README.md").data["configs"]}
    usual = [key for key, entry in configs.items() if key == "default" or entry.get("default") or len(configs) == 1]
    config = configs.get(name or next(iter(usual), None))
    if config is None:
        raise Refusal(f"the data set has the configs {', '.join(configs)[:600]}; choose one by adding ,config=NAME")
    return resolve(folder / config.get("data_dir", ""), config.get("data_files"))


def splits_of_folder(folder: Path, config: str | None, notify: Notify) -> Splits:
    if has_card(folder):
        return splits_by_card(folder, config)
    if config:
        raise Refusal(f"{folder} has no README.md that lists configs; leave config= out")
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        saved = datasets_package().load_from_disk(str(folder), keep_in_memory=False)
        parts = saved if isinstance(saved, dict) else {"train": saved}
        return {split: [Path(file["filename"]) for file in part.cache_files] for split, part in parts.items()}

    names = [name for name in glob.glob("**", root_dir=folder, recursive=True) if not (folder / name).is_dir()]
    names = [name for name in names if not ABOUT_THE_DATA.fullmatch(Path(name).name) and Path(name).name[0] != "_"]
    shards = in_order([folder / name for name in names if is_data(Path(name))])
    splits = {"train": shards}
    if shards and any(SPLIT_WORD.search(name) for name in names):
        chosen = {split: {file.resolve() for file in files} for split, files in resolve(folder, None).items()}
        splits = {split: [path for path in shards if path.resolve() in files] for split, files in chosen.items()}
    if unused := sorted({folder / name for name in names}.difference(*splits.values())):
        notify(f"warning: left out for its format, or for being in no split: {unused[0]} ({len(unused)} in all)")
    return splits


def choose(splits: dict[str, Any], choice: Choice) -> list[Any]:
    name, split = choice.name, choice.split
    splits = {str(key): list(files) for key, files in splits.items() if files}
    if not splits:
        raise Refusal(f"{name} holds no JSONL, JSON, Parquet, Arrow, CSV, TSV or .txt file")
    usual = ["validation", "test"] if choice.for_evaluation else ["train"]
    for wanted in [split] if split else usual + (list(splits) if len(splits) == 1 else []):
        if wanted in splits:
            return list(splits[wanted])
    raise Refusal(
        f"{name} has no split {split or usual[0]!r}, but {', '.join(splits)}; name one, as in "
        f"{name},split={next(iter(splits))}"
    )


def require_whole(files: list[Path], name: str) -> None:
    """A download that was interrupted leaves some of the shards in the cache."""
    for file in files:
        if count := re.search(r"-\d+-of-(\d+)", file.name):
            pattern = f"{glob.escape(file.name[: count.start()])}-*-of-{count.group(1)}*"
            if sum(other.parent == file.parent and other.match(pattern) for other in files) < int(count.group(1)):
                raise Refusal(f"the hub is out of reach, and only some shards of {name} are in its cache")


def download(choice: Choice, notify: Notify) -> list[Path]:
    require("huggingface_hub")
    from . import hub

    name = choice.name
    subject = f"{name} is not a file or a folder, and as a data set it"
    snapshot = hub.fetch(name, choice.revision, ["README.md"], subject, notify, "dataset")
    commit = snapshot.name
    if not hub.is_in_reach(name, commit):
        cached = choose(splits_of_folder(snapshot, choice.config, notify), choice)
        require_whole(cached, name)
        return cached
    datasets = datasets_package()
    datasets.config.USE_PARQUET_EXPORT = False  # It would ask another service for sizes and types, which are not used.
    builder = datasets.load_dataset_builder(name, choice.config, revision=commit)
    files = [address.partition(f"@{commit}/")[2] for address in choose(builder.config.data_files, choice)]
    if not all(is_data(Path(file)) for file in files):
        raise Refusal(f"{name} is not made of JSONL, JSON, Parquet, Arrow, CSV, TSV or .txt files of its own")
    hub.fetch(name, commit, [glob.escape(file) for file in files], f"the data set {name}", notify, "dataset")
    return [snapshot / file for file in files]


def files_of(choice: Choice, notify: Notify) -> list[Path]:
    try:
        if not Path(choice.name).is_dir():
            return download(choice, notify)
        return choose(splits_of_folder(Path(choice.name), choice.config, notify), choice)
    except Refusal:
        raise
    except Exception as error:
        remedy = f"; a config is chosen as in {choice.name},config=NAME" if "onfig" in str(error) else ""
        raise Refusal(f"cannot find the files of {choice.name}: {one_line(error)[:600]}{remedy}") from error
