"""Fingerprints of the code that a run depends on, computed from source files without importing.

A fingerprint covers the definitions that the run's `_target_`s name and, transitively, those that
they refer to, except in installed libraries. Comments, docstrings, formatting and the Python
version do not affect it. Results store the digest of user code, so its computation must not change.
"""

import ast
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from reglab import __version__, live_code
from reglab.config.targets import iterate_targets
from reglab.data.cache import get_cache_directory
from reglab.files import is_library_path, write_text
from reglab.storage.directories import USER_CODE, CodeDigests

PACKAGE_DIRECTORY = Path(__file__).parents[1]
WILDCARD = "*"  # every name in a module
SIDE_EFFECTS = ""  # the key of the statements that may affect any name in their module
UNREADABLE = "?"  # replaces an import path whose file has a syntax error
COMMON_TARGETS = ("reglab.run.run_job", "reglab.tasks.*")


class CodeReader:
    """Computes code fingerprints. It reads each file once, so only a new reader sees an edit."""

    def __init__(self) -> None:
        self._modules: dict[str, _Module | None] = {}
        self._fingerprints: dict[frozenset[str], CodeDigests] = {}

    def get_fingerprint(self, config: Mapping[str, Any]) -> CodeDigests:
        """Return one digest each for reglab's code, the main module's and the user's files.

        The user's digest is omitted if one of the files cannot be found or parsed.

        Args:
            config: The output of `Config.to_dict`.
        """
        targets = frozenset([*COMMON_TARGETS, *iterate_targets(config)])
        if targets not in self._fingerprints:
            self._fingerprints[targets] = self._compute_fingerprint(targets)
        return self._fingerprints[targets]

    def _compute_fingerprint(self, targets: frozenset[str]) -> CodeDigests:
        user_definitions, reglab_paths = self._trace_references(targets, within_reglab=False)
        code = {f"reglab {__version__}": self._hash_reglab_code(reglab_paths)}
        if live := live_code.get_definitions(targets):  # bytecode depends on the Python version
            code[f"main {sys.implementation.cache_tag}"] = live_code.hash_value(list(live.values()))
        if UNREADABLE not in reglab_paths and all(map(_is_importable, targets)):
            code[USER_CODE] = _hash_parts(user_definitions)
        return code

    def _hash_reglab_code(self, paths: set[str]) -> str:
        """Cached on disk until any source byte changes, because parsing reglab takes 0.1 s."""
        sources = [file.read_bytes() for file in sorted(PACKAGE_DIRECTORY.rglob("*.py"))]
        is_installed = is_library_path(PACKAGE_DIRECTORY)  # an installed copy is not traced
        key = _hash_parts([*sorted(paths), *sources, is_installed], length=24)
        cache_file = get_cache_directory() / "code" / key
        with suppress(OSError):
            return cache_file.read_text("utf-8")
        digest = _hash_parts(self._trace_references(paths, within_reglab=True)[0])
        with suppress(OSError):  # without a writable cache, the digest is recomputed each time
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            write_text(cache_file, digest)
        return digest

    def _trace_references(
        self, paths: Iterable[str], within_reglab: bool
    ) -> tuple[list[str], set[str]]:
        """Follow references from `paths`, either only inside reglab or only outside it.

        Returns:
            The serialised definitions reached, and the import paths that cross the boundary.
        """
        definitions, crossing, visited, stack = set(), set(), set(), list(paths)
        while stack:
            if (path := stack.pop()) in visited:
                continue
            visited.add(path)
            if _is_in_reglab(path) != within_reglab:
                crossing.add(path)
                continue
            module_name, name = self._resolve_path(path)
            if module := self._read_module(module_name):
                for text, references in module.iterate_definitions(name):
                    definitions.add(text + " ".join(references))  # an import alone may be edited
                    stack += references
            elif self._has_unparsable_file(path):
                crossing.add(UNREADABLE)
        return sorted(definitions - {""}), crossing

    def _has_unparsable_file(self, path: str) -> bool:
        prefixes = itertools.accumulate(path.split("."), lambda a, b: f"{a}.{b}")
        return any(_find_source_file(name) and not self._read_module(name) for name in prefixes)

    def _resolve_path(self, path: str) -> tuple[str, str]:
        """Split an import path into its longest module prefix and the next name, or `WILDCARD`."""
        module, *names = path.replace(":", ".").split(".")
        for name in names:
            if self._read_module(module) and not self._read_module(f"{module}.{name}"):
                return module, name
            module = f"{module}.{name}"
        return module, WILDCARD

    def _read_module(self, name: str) -> "_Module | None":
        if name not in self._modules:
            file = _find_source_file(name)
            self._modules[name] = _parse_module(name, file, file.read_bytes()) if file else None
        return self._modules[name]

    def unload_edited_modules(self) -> None:
        """If a user's module was edited, remove all those read so far from `sys.modules`.

        A notebook would otherwise keep running the code that it imported first.
        """
        modules = {name: m for name, m in self._modules.items() if m and not _is_in_reglab(name)}
        if any(_last_read_modules.get(name, m) is not m for name, m in modules.items()):
            for name in modules.keys() - {"__main__"}:
                sys.modules.pop(name, None)
        _last_read_modules.update(modules)


_last_read_modules: dict[str, "_Module"] = {}


class _Module:
    """A parsed source file without its docstrings.

    Attributes:
        statements: The top-level statements, by the name that they bind.
        imports: The import paths bound to each name, by an import statement at any depth.
    """

    def __init__(self, name: str, package: str, tree: ast.Module) -> None:
        self.name, self.package = name, package
        self.statements: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: defaultdict[str, set[str]] = defaultdict(set)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for bound_name, path in self._get_bindings(node).items():
                    self.imports[bound_name].add(path)
            elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                body = node.body[1:] if ast.get_docstring(node) else node.body
                node.body = body or [ast.Pass()]
        for statement in tree.body:
            if (bound := _get_bound_name(statement)) is not None:
                self.statements[bound].append(statement)
        for statement in tree.body:  # a decorator from this module may register what it decorates
            for decorator in getattr(statement, "decorator_list", ()):
                if any(path.startswith(f"{name}.") for path in self._find_references(decorator)):
                    self.statements[SIDE_EFFECTS].append(statement)
        self._serialized: dict[ast.stmt, tuple[str, list[str]]] = {}

    def iterate_definitions(self, name: str) -> Iterator[tuple[str, list[str]]]:
        """Yield each statement that defines `name`, serialised, with the import paths it uses."""
        for key in list(self.statements) if name == WILDCARD else [name, SIDE_EFFECTS]:
            for statement in self.statements.get(key, ()):
                if statement not in self._serialized:
                    text = serialize_ast(statement)
                    self._serialized[statement] = text, sorted(self._find_references(statement))
                yield self._serialized[statement]
        imported = [key for key in self.imports if name in (key, WILDCARD) or WILDCARD in key]
        yield "", sorted(path for key in imported for path in self.imports[key])

    def _find_references(self, tree: ast.AST) -> Iterator[str]:
        stack = [tree]  # a long expression is nested deeper than the recursion limit
        while stack:
            node, names = stack.pop(), list[str]()
            while isinstance(node, ast.Attribute):
                names, node = [node.attr, *names], node.value
            if not isinstance(node, ast.Name):
                stack += ast.iter_child_nodes(node)
                continue
            if node.id in self.statements:
                yield f"{self.name}.{node.id}"
            yield from (".".join([path, *names]) for path in self.imports.get(node.id, ()))

    def _get_bindings(self, node: ast.Import | ast.ImportFrom) -> dict[str, str]:
        """The import path of each name that `node` binds. `from m import *` gets the key `*m`."""
        if isinstance(node, ast.Import):
            roots = {alias.name.split(".")[0] for alias in node.names if not alias.asname}
            return {r: r for r in roots} | {a.asname: a.name for a in node.names if a.asname}
        module = resolve_name("." * node.level + (node.module or ""), self.package or "_")
        return {
            alias.asname or alias.name.replace("*", f"*{module}"): f"{module}.{alias.name}"
            for alias in node.names
        }


def serialize_ast(tree: ast.AST) -> str:
    """List the nodes breadth-first, each with its scalar fields and the shape of its child fields.

    `ast.unparse` and `ast.dump` differ between Python versions. Here, a field that a newer version
    adds is omitted while it is empty, as are the empty literals that some put into f-strings.
    """

    def describe_field(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(describe_field, value))
        return ... if isinstance(value, ast.AST) else value

    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            node.values = [part for part in node.values if getattr(part, "value", None) != ""]
    entries = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant | ast.MatchSingleton):
            entries.append(ascii(node.value))
        else:
            fields = sorted((name, describe_field(x)) for name, x in ast.iter_fields(node) if x)
            entries.append(f"{type(node).__name__}{fields!a}")
    return " ".join(entries)


def _get_bound_name(statement: ast.stmt) -> str | None:
    """The name that a top-level statement defines, `SIDE_EFFECTS`, or None to ignore it."""
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            return statement.name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.Import() | ast.ImportFrom() | ast.Pass():
            return None
        case ast.If() if ast.unparse(statement.test) in ("__name__ == '__main__'", "TYPE_CHECKING"):
            return None
    return SIDE_EFFECTS


@cache
def _parse_module(name: str, file: Path, source: bytes) -> _Module | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing the module reports the error
        return None
    return _Module(name, name if file.stem == "__init__" else name.rpartition(".")[0], tree)


def _find_source_file(module: str) -> Path | None:
    """The source file of `module`, or None if it has none or belongs to an installed library."""
    package, *submodules = module.split(".")
    for directory in _get_search_directories(package, tuple(sys.path)):
        path = directory.joinpath(package, *submodules)
        for file in (path / "__init__.py", path.with_name(f"{path.name}.py")):
            if file.is_file():
                return file
    return None


@cache
def _get_search_directories(package: str, search_path: tuple[str, ...]) -> list[Path]:
    if package == "reglab":
        search_path = (str(PACKAGE_DIRECTORY.parent),)
    elif package in sys.stdlib_module_names:
        return []
    return [Path(directory) for directory in search_path if not is_library_path(directory)]


def _hash_parts(parts: list[Any], length: int = 8) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:length]


def _is_in_reglab(path: str) -> bool:
    return path.split(".")[0] == "reglab"


def _is_importable(path: str) -> bool:
    name = path.split(".")[0]
    return name in sys.modules or bool(_find_source_file(name) or PathFinder.find_spec(name))
