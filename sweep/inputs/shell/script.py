"""The commands that a Bash script would run, with the variables that it sets filled in."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from sweep.inputs.errors import InputError
from sweep.inputs.shell.secrets import code_without, is_secret, without_secrets
from sweep.inputs.shell.words import BREAK, broken_at_spaces, is_known, shown, unknown

_SHELLS = ("sh", "bash", "dash", "zsh")
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_BLOCKS = {
    **dict.fromkeys(("if_statement", "elif_clause", "else_clause", "case_item"), "a branch"),
    **dict.fromkeys(("for_statement", "c_style_for_statement", "while_statement"), "a loop"),
    "function_definition": "a function",
}
_VARIABLE = re.compile(r"\$\{?(\w+|@)(?:\[[@*]\])?(?:(:?[-=?]).*)?\}?", re.DOTALL)


class Statement(NamedTuple):
    """One command, without its secrets."""

    words: list[str]
    variables: dict[str, str]  # as they then stand
    files: dict[str, str]  # the text of those that were written before it, by `file_key`
    assumed: set[str]  # the variables in it that may be set otherwise when it is run
    exported: list[str]  # the names of those in its environment
    within: set[str]  # such as "a loop"


def file_key(path: str) -> str:
    """What a script's file goes by. It may be in a variable, with or without braces."""
    return re.sub("[{}]", "", PurePosixPath(shown(path)).name)


class Script:
    """A reader that follows the assignments. It never sees this process's own environment."""

    def __init__(self, variables: Mapping[str, str] = {}, files: Mapping[str, str] = {}) -> None:
        self.variables = {name: text for name, text in variables.items() if not is_secret(name)}
        self.files, self._exported = dict(files), list(variables)
        self._within: list[str] = []
        self.statements: list[Statement] = []
        self._rests_on: dict[str, set[str]] = {}  # by variable, those that were assumed for it
        self._assumed: set[str] = set()  # for the statement at hand

    def read(self, text: str) -> "Script":
        """Go through some lines."""
        root = Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node
        if root.has_error:
            raise InputError(
                f"line {_first_error(root).start_point.row + 1}: Bash would not take this. Look "
                "for a quote or bracket that is left open, or a placeholder such as <model>."
            )
        try:
            self._visit(root)
        except RecursionError:
            raise InputError("it is nested too deeply. Give the server's command alone.") from None
        return self

    def run(self, words: Sequence[str]) -> "Script":
        """Note a command, or if it hands a script to a shell, read that."""
        for place, (shell, flag) in enumerate(pairwise(words[:-1])):
            if PurePosixPath(shell).name in _SHELLS and re.fullmatch(r"-[a-z]*c[a-z]*", flag):
                text, *arguments = words[place + 2 :]
                self.variables["@"] = BREAK.join(arguments[1:])
                self._within.append("a shell")
                self.read(shown(text))
                self._within.pop()
                return self
        statement = Statement(
            words=without_secrets(list(words)),
            variables=dict(self.variables),
            files=dict(self.files),
            assumed=set(self._assumed),
            exported=list(dict.fromkeys(self._exported)),
            within=set(self._within),
        )
        self.statements.append(statement)
        return self

    def _visit(self, node: Node) -> None:
        if node.type == "variable_assignment":
            self._assign(node)
        elif node.type == "command":
            self._command(node)
        elif node.type == "redirected_statement":
            self._redirected(node)
        elif node.type in _BLOCKS:
            self._block(node, _BLOCKS[node.type])
        elif node.type == "list" and _has_test(node):
            self._block(node, "a branch")
        else:
            if node.type == "declaration_command" and node.children[0].type == "export":
                names = (re.match(r"\w+", _source(child)) for child in node.named_children)
                self._exported += [name[0] for name in names if name]
            for child in node.named_children:
                self._visit(child)

    def _block(self, node: Node, kind: str) -> None:
        """What a branch or a loop sets holds only within it. A function is taken to be called."""
        before = dict(self.variables)
        self._within.append(kind)
        for child in node.named_children:
            if child.type in ("elif_clause", "else_clause"):
                self._restore(before)
            self._visit(child)
        if self._within.pop() != "a function":
            self._restore(before)

    def _restore(self, variables: dict[str, str]) -> None:
        changed = (name for name, text in variables.items() if self.variables.get(name) != text)
        self._rests_on |= {name: {name} for name in changed}
        self.variables = dict(variables)

    def _assign(self, node: Node) -> None:
        self._assumed = set()
        name, value = _source(node.children[0]), node.child_by_field_name("value")
        text = self._text(value, quoted=True) if value else ""
        if node.children[1].type == "+=":
            between = BREAK if value and value.type == "array" else ""
            text = self.variables.get(name, "") + between + text
            self._assumed |= self._rests_on.get(name, set())
        self._set(name, text)

    def _set(self, name: str, text: str) -> None:
        """One that is a single word, and not all known, is better shown by its own name."""
        if is_secret(name) or not (is_known(text) or BREAK in broken_at_spaces(text)):
            self.variables.pop(name, None)
        else:
            self.variables[name], self._rests_on[name] = text, set(self._assumed)

    def _command(self, node: Node, further: Sequence[Node] = ()) -> None:
        self._assumed = set()
        nodes = [child for child in node.named_children if not child.type.endswith("redirect")]
        words = [word for child in (*nodes, *further) for word in self._words(child)]
        if words and words[0].startswith("-"):
            raise InputError(
                f"line {node.start_point.row + 1}: it starts with a flag. End the line before it "
                "with a backslash, and leave no space, comment or empty line after that."
            )
        self.run(words)

    def _redirected(self, node: Node) -> None:
        """The parser takes the arguments after `> log` for further files."""
        documents = [child for child in node.children if child.type == "heredoc_redirect"]
        parts = [*node.children, *(child for each in documents for child in each.children)]
        redirects = (part for part in parts if part.type == "file_redirect")
        files = [redirect.children_by_field_name("destination") for redirect in redirects]
        body = node.child_by_field_name("body")
        if documents and files and files[0]:
            self.files[file_key(self._text(files[0][0], quoted=True))] = self._document(parts)
        elif body and body.type == "command":
            self._command(body, [word for names in files for word in names[1:]])
        elif body:
            self._visit(body)

    def _document(self, parts: list[Node]) -> str:
        start, body = (
            next((part for part in parts if part.type == kind), None)
            for kind in ("heredoc_start", "heredoc_body")
        )
        if not (start and body):
            return ""
        indent = " " * body.start_point.column  # The parser leaves out that of the first line.
        is_plain = _source(start)[0] in "'\"\\"
        return indent + (_source(body) if is_plain else self._within_quotes(body))

    def _words(self, node: Node) -> list[str]:
        words = self._text(node, quoted=False).split(BREAK)
        return [word for word in words if word or _source(node) in ('""', "''")]

    def _text(self, node: Node, quoted: bool) -> str:
        source = _source(node)
        if node.type in _EXPANSIONS:
            return self._expanded(node, quoted)
        if node.type == "string":
            return self._within_quotes(node).removeprefix('"').removesuffix('"')
        if node.type == "raw_string":
            return source[1:-1]
        if node.type == "array":
            items = (part for part in node.named_children if part.type != "comment")
            return BREAK.join(word for item in items for word in self._words(item))
        if node.type in ("concatenation", "command_name"):
            return "".join(self._text(part, quoted) for part in node.children)
        if node.type == "variable_assignment":
            return "".join(self._text(part, quoted=True) for part in node.children)
        if node.type in ("ansi_c_string", "process_substitution"):
            return code_without(source, quoted=False)
        return re.sub(r"\\(.)", r"\1", source)

    def _within_quotes(self, node: Node) -> str:
        source, at, parts = node.text or b"", 0, []
        for child in node.named_children:
            if child.type in _EXPANSIONS:
                # The parser counts the spaces before a variable as a part of it.
                start = source.index(_source(child).lstrip().encode(), at)
                parts += [_unescaped(source[at:start]), self._expanded(child, quoted=True)]
                at = child.end_byte - node.start_byte
        return "".join([*parts, _unescaped(source[at:])])

    def _expanded(self, node: Node, quoted: bool) -> str:
        source = _source(node).lstrip()
        if not (match := _VARIABLE.fullmatch(source)):
            return code_without(source, quoted)
        name, operator = match[1], (match[2] or "")[-1:]
        if is_secret(name):
            return unknown(f"${{{name}}}", quoted)
        text = self.variables.get(name)
        self._assumed |= self._rests_on.get(name, set())
        if not text and operator in ("-", "="):
            text = "".join(self._text(part, quoted=True) for part in node.named_children[1:])
            self._assumed.add(name if name.isidentifier() else f"${name}")
            if operator == "=":
                self._set(name, text)
        if text is None:
            return code_without(source, quoted)
        return text if quoted else broken_at_spaces(text)


def _source(node: Node) -> str:
    return (node.text or b"").decode()


def _unescaped(text: bytes) -> str:
    """As between double quotes."""
    return re.sub(r'\\(?:\n|([\\$`"]))', lambda match: match[1] or "", text.decode())


def _has_test(node: Node) -> bool:
    """Whether commands that are joined by && or || have a condition, such as [ "$BIG" = 1 ]."""
    if node.type in ("list", "negated_command"):
        return any(map(_has_test, node.named_children))
    return node.type == "test_command" or _source(node).startswith("test ")


def _first_error(node: Node) -> Node:
    while faulty := [child for child in node.children if child.has_error]:
        node = faulty[0]
    return node
