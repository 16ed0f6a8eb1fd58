"""Tell from a chat template's syntax tree whether it only copies the turns' texts.

If so, one rendering serves every conversation of the same roles and parts. The rules name what is
known to be harmless, so a template that does anything else with a text is rendered each time.
"""

import re
from enum import IntEnum

import jinja2
from jinja2 import nodes

_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")  # these write nothing
_STATEMENTS = (nodes.Template, nodes.If, nodes.Break, nodes.Continue)
_TYPE_TESTS = {"string", "defined", "undefined", "none", "mapping", "iterable", "sequence"}
_LOOP_COUNTERS = {"index", "index0", "revindex", "revindex0", "first", "last", "length"}


class _Holds(IntEnum):
    NO_TEXT = 0
    STRUCTURE = 1  # the messages, one of them, its parts or one part
    TEXT = 2  # a string with a turn's text in it


class _UnprovenError(Exception):
    pass


class TextUse:
    """`copies` if texts are only written out. `trims` if they may be stripped on the way."""

    def __init__(self, source: str, *, takes_parts: bool) -> None:
        content = _Holds.STRUCTURE if takes_parts else _Holds.TEXT
        self._fields = {"content": content, "text": _Holds.TEXT}
        self._names = {"messages": _Holds.STRUCTURE}
        self.trims = False
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        try:
            tree = environment.parse(_GENERATION_TAG.sub("", source))
            before: dict[str, _Holds] = {}
            while before != self._names:  # a loop can use a name above its assignment
                before = dict(self._names)
                self._holds(tree)
            self.copies = True
        except (_UnprovenError, jinja2.TemplateSyntaxError):
            self.copies = False

    def _holds(self, node: nodes.Node) -> _Holds:
        match node:
            case nodes.Name(name="loop" | "self" | "strftime_now"):
                raise _UnprovenError
            case nodes.Name(name=name):
                return self._names.get(name, _Holds.NO_TEXT)
            case nodes.Getattr(node=nodes.Name(name="loop"), attr=key) if key in _LOOP_COUNTERS:
                return _Holds.NO_TEXT
            case nodes.Getattr(node=of, attr=key) if self._holds(of):
                return self._field(of, key)
            case nodes.Getitem(node=of, arg=nodes.Const(value=str(key))) if self._holds(of):
                return self._field(of, key)
            case nodes.Getitem(node=of, arg=at) if self._holds(of) and _is_position(at):
                self._require(at, _Holds.NO_TEXT)
                return self._require(of, _Holds.STRUCTURE)
            case nodes.Output() | nodes.Concat() | nodes.Add():
                found = max(map(self._holds, node.iter_child_nodes()), default=_Holds.NO_TEXT)
                return _Holds.TEXT if found else found
            case nodes.CondExpr(test=test, expr1=one, expr2=other):
                self._require(test, _Holds.STRUCTURE)
                return max(self._holds(one), self._holds(other or one))
            case nodes.Test(node=of, name=name) if name in _TYPE_TESTS:
                self._holds(of)
                return _Holds.NO_TEXT
            case nodes.Compare(expr=nodes.Const(value=str()), ops=[key]) if "in" in key.op:
                self._require(key.expr, _Holds.STRUCTURE)  # asks for a key, as in 'image' in part
                return _Holds.NO_TEXT
            case nodes.Filter(node=nodes.Expr() as of) if self._holds(of):
                return self._filtered(of, node)
            case nodes.Assign(target=nodes.Name(name=name), node=value):
                self._assign(name, self._holds(value))
                return _Holds.NO_TEXT
            case nodes.For(target=nodes.Name(name=name)):
                self._assign(name, self._require(node.iter, _Holds.STRUCTURE))
                return self._block(node)
            case _ if isinstance(node, _STATEMENTS):
                return self._block(node)
            case nodes.And() | nodes.Or() | nodes.Not():
                return max(self._require(x, _Holds.STRUCTURE) for x in node.iter_child_nodes())
            case nodes.Stmt() if not isinstance(node, nodes.Assign):
                raise _UnprovenError  # macros and blocks capture what is written
        for child in node.iter_child_nodes():
            self._require(child, _Holds.NO_TEXT)
        return _Holds.NO_TEXT

    def _block(self, node: nodes.Node) -> _Holds:
        if test := getattr(node, "test", None):
            self._require(test, _Holds.STRUCTURE)
        for child in node.iter_child_nodes():
            self._holds(child)
        return _Holds.NO_TEXT

    def _field(self, of: nodes.Node, key: str) -> _Holds:
        self._require(of, _Holds.STRUCTURE)
        if hasattr(dict, key) or hasattr(list, key):
            raise _UnprovenError
        return self._fields.get(key, _Holds.NO_TEXT)

    def _filtered(self, of: nodes.Node, node: nodes.Filter) -> _Holds:
        arguments = list(node.iter_child_nodes(exclude=("node",)))
        if node.name == "trim" and not arguments:
            self.trims = True
            return _Holds.TEXT
        self._require(of, _Holds.STRUCTURE)
        for argument in arguments:
            self._require(argument, _Holds.NO_TEXT)
        by_kind = arguments[:1] in ([nodes.Const("type")], [nodes.Const("role")])
        if node.name == "list" or (node.name in ("selectattr", "rejectattr") and by_kind):
            return _Holds.STRUCTURE
        if node.name == "length":
            return _Holds.NO_TEXT
        raise _UnprovenError

    def _assign(self, name: str, value: _Holds) -> None:
        self._names[name] = max(value, self._names.get(name, _Holds.NO_TEXT))

    def _require(self, node: nodes.Node, most: _Holds) -> _Holds:
        if (found := self._holds(node)) > most:
            raise _UnprovenError
        return found


def _is_position(node: nodes.Node) -> bool:
    number = node.node if isinstance(node, nodes.Neg) else node
    return isinstance(node, nodes.Slice) or type(getattr(number, "value", None)) is int
