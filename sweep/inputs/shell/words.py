"""The words of a command, some parts of which only running it would tell.

Such a part, as `$(hostname)` or a variable that is never set, stays in its word as the shell spells
it, between two of Unicode's private characters.
"""

import re
import shlex

_QUOTED, _BARE, _END = "\ue000", "\ue001", "\ue002"
_UNKNOWN = re.compile(f"([{_QUOTED}{_BARE}])([^{_END}]*){_END}")
BREAK = "\x1f"
"""Between the words of an array, and those of a variable without quotes."""


def unknown(source: str, quoted: bool = True) -> str:
    """A part of a word, from its source."""
    return (_QUOTED if quoted else _BARE) + shown(source) + _END


def is_known(word: str) -> bool:
    """Whether all of it is plain text."""
    return _END not in word


def shown(word: str) -> str:
    """For a message."""
    return re.sub(f"[{_QUOTED}{_BARE}{_END}]", "", word)


def broken_at_spaces(text: str) -> str:
    """As the shell splits the value of a variable that has no quotes."""
    return re.sub(rf"{_UNKNOWN.pattern}|\s+", lambda match: match[0] if match[1] else BREAK, text)


def spelled(word: str) -> str:
    """For the shell, which then takes all but the unknown parts as text."""
    if word.startswith("~/"):
        return "~/" + (word[2:] and spelled(word[2:]))
    first, *rest = _UNKNOWN.split(word)
    parts = [shlex.quote(first) if first or not rest else ""]
    for mark, source, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [f'"{source}"' if mark == _QUOTED else source, text and shlex.quote(text)]
    return "".join(parts)


def in_here_document(text: str) -> str:
    """The same for the lines between `<<END` and `END`."""
    pattern = rf"{_UNKNOWN.pattern}|[\\$`]"
    return re.sub(pattern, lambda match: match[2] if match[1] else f"\\{match[0]}", text)
