"""Keys and tokens are dropped as soon as they are read. A variable takes each one's place, and a
command does not start while that is unset."""

import re
from typing import Any

from sweep.inputs.shell.words import is_known, shown, unknown

_NAME = re.compile(r"(?i)secret|passw|credential|authorization|(keys?|token|auth)([-_]\w\w?)?$")
_VARIABLE = re.compile(r"([A-Z\d]+_)*(KEYS?|TOKEN|PASS|PWD|AUTH|HEADERS?|COOKIE|DSN)(_[A-Z\d]+)*")
_ASSIGNMENT = re.compile(r"([\w.-]+)=")
_IN_JSON = re.compile(r"""((["'])([\w.-]+)\2\s*:\s*(["']))((?:\\.|(?!\4).)*)""")
_BY_FORM = {
    "LOGIN": re.compile(r"(?<=://)[^/\s]+(?=@)"),
    "QUERY": re.compile(r"""(?<=\?)\w[\w.-]*=[^\s"']+"""),
    "TOKEN": re.compile(r"\b(hf_|sk-|nvapi-|gh[pous]_)[\w-]{16,}|(?<=Bearer )[\w.~+/=-]+"),
}


def is_secret(name: str) -> bool:
    """Whether a flag, a variable or a key of this name holds one."""
    return bool(_NAME.search(name) or _VARIABLE.fullmatch(name))


def demanded(name: str) -> str:
    """A variable that must be set, named after a flag or after itself."""
    variable = re.sub(r"\W+", "_", name).strip("_")
    return unknown(f"${{{variable if name.isidentifier() else variable.upper()}:?}}")


def without_secrets(words: list[str]) -> list[str]:
    """A command. A flag may have several keys, which one variable then stands for."""
    kept: list[str] = []
    flag, keys = "", 0
    for word in words:
        if flag and not word.startswith("-" if keys else "--"):
            kept += [] if keys else [_stand_in(flag, word)]
            flag, keys = flag if "key" in flag else "", keys + 1
        else:
            kept.append(_word_without(word))
            flag, keys = word if re.fullmatch(r"-[\w.-]+", word) and is_secret(word) else "", 0
    return kept


def code_without(source: str, quoted: bool) -> str:
    """An unknown part of a word. Code with a secret in it goes as a whole."""
    words = re.split(r"[\s(){}`:+]+", source)
    is_clean = without_secrets(words) == words and text_without(source) == source
    return unknown(source, quoted) if is_clean else demanded("SECRET")


def value_without(value: Any, name: str = "") -> Any:
    """What a YAML file has under a name."""
    if isinstance(value, dict):
        return {key: value_without(own, str(key)) for key, own in value.items()}
    if isinstance(value, list):
        return [value_without(own, name) for own in value]
    if is_secret(name) and value and value is not True:
        return _stand_in(name, str(value))
    return text_without(value) if isinstance(value, str) else value


def text_without(text: str) -> str:
    """Less those in JSON and in URLs, and those that are known by their form."""

    def in_json(match: re.Match[str]) -> str:
        return match[1] + _stand_in(match[3], match[5]) if is_secret(match[3]) else match[0]

    text = _IN_JSON.sub(in_json, text)
    for name, form in _BY_FORM.items():
        stand_in = demanded(name)
        text = form.sub(stand_in if is_known(text) else shown(stand_in), text)
    return text


def _word_without(word: str) -> str:
    for match in _ASSIGNMENT.finditer(word):
        if is_secret(match[1]):
            return text_without(word[: match.end()]) + _stand_in(match[1], word[match.end() :])
    return text_without(word)


def _stand_in(name: str, value: str) -> str:
    """A variable of the user's own keeps its name."""
    own = None if is_known(value) else re.fullmatch(r"\$\{?(\w+)(:\?)?\}?", shown(value))
    return demanded(own[1] if own else name)
