"""The command that starts one server: read, changed, and written as its user spelled it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from sweep.engines.reader import Given
from sweep.engines.registry import ENGINES, REAL_ENGINES
from sweep.engines.spec import EngineSpec
from sweep.inputs.errors import fold
from sweep.inputs.shell.secrets import demanded
from sweep.inputs.shell.words import in_here_document, is_known, spelled, unknown

_SWITCH = re.compile(r"--(no|enable|disable|enforce|trust)[-_]|--headless")
_FLAG = re.compile(r"--?[a-zA-Z]")
_NEGATION = re.compile("(--)?no[-_]")
_OPTIONS = unknown("$OPTIONS")
_ONLY_MENTION = ("echo", "printf", "pkill", "pgrep", "grep", "which", "type", "command", "test")
_NO_SERVER = ("disaggregated", "--help", "-h", "--version")


class Argument(NamedTuple):
    """A flag with its value, or a word that belongs to none."""

    words: tuple[str, ...]  # as they were typed
    flag: str = ""  # as the engine's table spells it, if it is there
    value: Any = None


@dataclass(frozen=True)
class Command:
    """Its words may have unknown parts, as in `inputs.shell.words`."""

    engine: EngineSpec
    start: tuple[str, ...]  # all before the engine's arguments
    arguments: tuple[Argument, ...]
    options: dict[str, Any] = field(default_factory=dict)  # of its YAML file
    variables: dict[str, str] = field(default_factory=dict)
    has_new_options: bool = False

    @property
    def given(self) -> Given:
        """Its settings, wherever they stand."""
        typed = [(argument.flag, argument.value) for argument in self.arguments]
        filed = [_option(self.engine, key, value) for key, value in self.options.items()]
        values: dict[str, Any] = {}
        for flag, value in typed + filed if self.engine.reader.file_overrides else filed + typed:
            earlier = values.get(fold(flag))
            both_tables = isinstance(earlier, dict) and isinstance(value, dict)
            values[fold(flag)] = earlier | value if both_tables else value
        assigned = dict(word.split("=", 1) for word in self.start if re.match(r"\w+=", word))
        return Given(values, self.engine.flags, self.variables | assigned)

    @property
    def options_flag(self) -> str:
        """That which names its YAML file, if it has one."""
        given = self.given
        return next((flag for flag in self.engine.reader.file_flags if given[flag]), "")

    def with_flag(self, name: str, value: Any) -> "Command":
        """None removes it. A name with dots is an entry of a table, whose others stay."""
        flag, *path = name.split(".")
        if path:
            value = _with_entry(self.given.table(flag), path, value) or None
        keys = [
            key for key in self.options if fold(_option(self.engine, key, True)[0]) == fold(flag)
        ]
        if not keys and (flag.startswith("-") or value is None):
            return self._with_argument(flag, value)
        kept = next((key for key in keys if not _NEGATION.match(str(key))), flag.lstrip("-"))
        options = {key: own for key, own in self.options.items() if key == kept or key not in keys}
        changed = replace(
            self._with_argument(flag, None), options=_with_entry(options, [kept], value)
        )
        if not self.has_new_options:
            mount = f"--volume={_OPTIONS}:{_OPTIONS}:ro"
            changed = replace(changed, start=_for_docker(self.start, mount), has_new_options=True)
        return changed._with_argument(
            self.options_flag or self.engine.reader.file_flags[0], _OPTIONS
        )

    def _with_argument(self, flag: str, value: Any) -> "Command":
        places = [n for n, own in enumerate(self.arguments) if fold(own.flag) == fold(flag)]
        others = [own for n, own in enumerate(self.arguments) if n not in places]
        if value is not None:
            typed = self.arguments[places[0]].words[0] if places else flag
            place = places[0] if places else len(others)
            others.insert(place, Argument(_words_like(typed, flag, value), flag, value))
        return replace(self, arguments=tuple(others))

    def with_variable(self, name: str, value: str | None) -> "Command":
        """In its environment. Docker passes on only what it is told to."""
        start: list[str] = []
        was_set = False
        for word in self.start:
            if not (setting := re.match(rf"(--env=|-e)?{name}=", word)):
                start.append(word)
            elif value:
                start.append(setting[0] + value)
                was_set = True
            elif start[-1:] in (["-e"], ["--env"]):
                start.pop()
        if value and not was_set:
            new = f"{name}={value}"
            start = list(_for_docker(start, f"--env={new}")) if _is_docker(start) else [new, *start]
        return replace(self, start=tuple(start))

    def on_other_gpus(self) -> "Command":
        """Any choice of GPUs in it becomes a variable that the user must set."""
        start = []
        for before, word in pairwise(("", *self.start)):
            choice = re.match(r".*_VISIBLE_DEVICES=|--gpus=", word)
            is_choice = (choice or before == "--gpus") and not word.endswith("all")
            start.append((choice[0] if choice else "") + demanded("GPUS") if is_choice else word)
        return replace(self, start=tuple(start))

    def __str__(self) -> str:
        """To paste into a terminal."""
        start = (_spelled_assignment(word) for word in self.start)
        rest = (spelled(word) for argument in self.arguments for word in argument.words)
        lines = [" ".join([*start, *rest])]
        if self.has_new_options:
            text = in_here_document(as_json(self.options, indent=2))
            lines[:0] = ["OPTIONS=$(mktemp --suffix .yaml)", 'cat > "$OPTIONS" <<END', text, "END"]
        return "\n".join(lines)


def as_json(value: Any, indent: int | None = None) -> str:
    """It keeps the marks around unknown parts."""
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)


def _is_docker(start: Sequence[str]) -> bool:
    return bool({"docker", "podman"} & set(start)) and "run" in start


def _for_docker(start: Sequence[str], option: str) -> tuple[str, ...]:
    """With an option of `docker run`, if that is what starts the server."""
    if not _is_docker(start):
        return tuple(start)
    place = start.index("run") + 1
    return (*start[:place], option, *start[place:])


def _spelled_assignment(word: str) -> str:
    """Quotes around the name would make it a command."""
    name, equals, value = word.partition("=")
    return f"{name}={spelled(value)}" if equals and name.isidentifier() else spelled(word)


def _with_entry(table: Mapping[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    key, *rest = path
    if rest:
        inner = table.get(key)
        value = _with_entry(inner if isinstance(inner, dict) else {}, rest, value) or None
    changed = {**table, key: value}
    return {name: own for name, own in changed.items() if name != key or own is not None}


def _words_like(typed: str, flag: str, value: Any) -> tuple[str, ...]:
    """A flag's words, in the manner of the first of those that it had."""
    if value is True:
        return (flag,)
    text = as_json(value) if isinstance(value, dict) else str(value)
    if not _FLAG.match(typed):
        return (text,)
    name, equals, _ = typed.partition("=")
    name = name.partition(".")[0]
    return (f"{name}={text}",) if equals else (name, text)


def command_in(words: list[str]) -> Command | None:
    """That of the engine which some words start, if they start one."""
    if not words or words[0] in _ONLY_MENTION:
        return None
    if words[0] == "exec":  # Pasted, it would close the terminal.
        words = words[1:]
    for find_end in (_end_of_program, _end_of_image):
        for engine in REAL_ENGINES.values():
            if end := find_end(engine, words):
                if set(words[end : end + 1]) & set(_NO_SERVER):
                    return None
                return Command(engine, tuple(words[:end]), _arguments(engine, words[end:]))
    return None


def _end_of_program(engine: EngineSpec, words: list[str]) -> int:
    names = [PurePosixPath(word).name for word in words]
    for program in map(str.split, engine.reader.programs):
        for start in range(len(words)):
            if names[start : start + len(program)] == program:
                return start + len(program)
    return 0


def _end_of_image(engine: EngineSpec, words: list[str]) -> int:
    """In `docker run`, an image that starts the engine by itself."""
    pattern = rf"[\w.:/-]*/{engine.reader.image}[^/]*"
    for place, word in enumerate(words):
        if engine.reader.image and "run" in words[:place] and re.fullmatch(pattern, word):
            return place + (2 if words[place + 1 : place + 2] == ["serve"] else 1)
    return 0


def _arguments(engine: EngineSpec, words: list[str]) -> tuple[Argument, ...]:
    """The first word that belongs to no flag is the model, unless a flag names that."""
    found, left = list[Argument](), words[::-1]
    while left:
        word = left.pop()
        if not _FLAG.match(word):
            found.append(Argument((word,)))
            continue
        name, equals, text = word.partition("=")
        flag = _flag_named(engine, name.partition(".")[0])
        if equals:
            found.append(_argument((word,), flag, name, text))
        elif left and not _FLAG.match(left[-1]) and not _SWITCH.match(flag):
            found.append(_argument((word, left[-1]), flag, name, left.pop()))
        else:
            found.append(Argument((word,), *_option(engine, flag, True)))
    model_flag = engine.reader.model_flag
    plain = [n for n, own in enumerate(found) if not own.flag and (not n or is_known(own.words[0]))]
    if plain and (plain[0] == 0 or all(own.flag != model_flag for own in found)):
        found[plain[0]] = found[plain[0]]._replace(flag=model_flag, value=found[plain[0]].words[0])
    return tuple(found)


def _argument(words: tuple[str, ...], flag: str, name: str, text: str) -> Argument:
    """vLLM takes a table as JSON, or entry by entry: `--speculative-config.method mtp`."""
    if path := name.split(".")[1:]:
        return Argument(words, flag, _with_entry({}, path, _from_json(text)))
    return Argument(words, flag, _as_table(text))


def _option(engine: EngineSpec, name: str, value: Any) -> tuple[str, Any]:
    """The flag and the value that a switch, or an entry of the YAML file, stands for."""
    if value is True and (negation := _NEGATION.match(str(name))):
        return _flag_named(engine, f"--{name[negation.end() :]}"), False
    return _flag_named(engine, name), _as_table(value)


def _as_table(value: Any) -> Any:
    return _from_json(value) if isinstance(value, str) and value.lstrip()[:1] == "{" else value


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _flag_named(engine: EngineSpec, name: str) -> str:
    """The table's spelling, for another one or for the start of it, which argparse accepts."""
    known, wanted = _known_flags(engine.name), fold(str(name))
    longer = {flag for key, flag in known.items() if key.startswith(wanted)}
    is_abbreviated = str(name).startswith("--") and len(longer) == 1
    return known.get(wanted) or (longer.pop() if is_abbreviated else str(name))


@cache
def _known_flags(name: str) -> dict[str, str]:
    engine = ENGINES[name]
    reader = engine.reader
    names = [*(flag.name for flag in engine.flags), *reader.unmodelled, *reader.aliases.values()]
    names += [reader.model_flag, *reader.file_flags]
    spellings = {flag.partition(".")[0]: flag.partition(".")[0] for flag in names} | reader.aliases
    return {fold(spelling): flag for spelling, flag in spellings.items()}
