"""No files of a crate import each other in a circle, apart from a module and its own descendants.

The check reads the source, so it needs no binary. A module is a tuple of names, and `()` is the crate's root.
"""

import re
from itertools import pairwise
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
SOURCES = [REPOSITORY / "src", REPOSITORY / "python/src", *sorted(REPOSITORY.glob("crates/*/src"))]
ROOTS = [source / name for source in SOURCES for name in ("lib.rs", "main.rs") if (source / name).exists()]

COMMENT = r"//[^\n]*|/\*.*?\*/"
LITERAL = r"""\b[bc]?r(?P<hashes>#*)".*?"(?P=hashes)|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'"""
NOT_CODE = re.compile(rf'(?P<kept>#\[path = ".*?"\])|{COMMENT}|{LITERAL}', re.S)
TEST_ONLY = re.compile(r"#\[(?:cfg\((?:all\()?|tokio::)?test\b.*?\]")
FILE_MODULE = re.compile(r'(?:#\[path = "(.*)"\][^;]*)?\bmod (\w+);')
INLINE_MODULE = re.compile(r"\bmod (\w+) \{")
USE = re.compile(r"\buse\s+([\w\s:{},*$]+);")
INNERMOST_GROUP = re.compile(r"([\w:]*)\{([^{}]*)\}")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def end_of_item(code, start):
    """Returns the offset just past the item or statement that begins at `start`."""
    depth = 0
    for mark in re.compile(r"[][(){};]").finditer(code, start):
        depth += (mark[0] in "[({") - (mark[0] in "])}")
        if depth < 0:
            return mark.start()
        if depth == 0 and mark[0] in ";}":
            return mark.end()
    return len(code)


def product_code(file):
    """Returns a file's text without comments, literals and test-only items."""
    code = NOT_CODE.sub(r"\g<kept> ", file.read_text())
    while attribute := TEST_ONLY.search(code):
        code = code[: attribute.start()] + code[end_of_item(code, attribute.end()) :]
    return code


def used_paths(tree):
    """Yields the name and the path of each leaf of a `use` tree."""
    while group := INNERMOST_GROUP.search(tree):
        leaves = [group[1] + leaf.strip() for leaf in group[2].split(",") if leaf.strip()]
        tree = tree[: group.start()] + ",".join(leaves) + tree[group.end() :]
    for leaf in tree.replace("$", "").split(","):
        path, _, alias = leaf.strip().partition(" as ")
        names = path.removesuffix("::self").split("::")
        yield alias or names[-1], names


class Crate:
    """The modules that a root file declares, directly or not."""

    def __init__(self, root):
        self.folder = root.parent
        self.files = {}
        self.code = {}
        self.uses = {}
        self.add((), root, product_code(root))

    def add(self, module, file, code):
        while inline := INLINE_MODULE.search(code):
            end = end_of_item(code, inline.start())
            self.add((*module, inline[1]), file, code[inline.end() : end - 1])
            code = code[: inline.start()] + code[end:]
        self.files[module] = file.relative_to(self.folder).as_posix()
        self.code[module] = USE.sub("", code)
        self.uses[module] = [leaf for tree in USE.findall(code) for leaf in used_paths(tree)]
        for moved_to, name in FILE_MODULE.findall(code):
            stem = self.folder.joinpath(*module, name)
            child = stem / "mod.rs" if (stem / "mod.rs").exists() else stem.with_suffix(".rs")
            child = file.parent / moved_to if moved_to else child
            self.add((*module, name), child, product_code(child))

    def globs(self, module):
        return [path[:-1] for name, path in self.uses[module] if name == "*"]

    def defines(self, module, name):
        return re.search(rf"\b(?:struct|enum|union|trait|type|fn|const|static) {name}\b", self.code[module])

    def owner(self, module, path, followed=()):
        """Returns the module that defines what `path` names in `module`, through any re-exports."""
        if not path or path == ["*"]:
            return module
        name, *rest = path
        step = {"crate": (), "super": module[:-1], "self": module}.get(name, (*module, name))
        if step in self.files and (rest or name not in dict(self.uses[module])):
            return self.owner(step, rest, followed)
        if (module, name) in followed:
            return module
        followed = (*followed, (module, name))
        if target := dict(self.uses[module]).get(name):
            return self.owner(module, target + rest, followed)
        if self.defines(module, name):
            return module
        for glob in self.globs(module):
            found = self.owner(module, glob + path, followed)
            if self.defines(found, name):
                return found
        # Any other name comes from a macro or another crate, and counts as the last module's that named it.
        return module

    def paths(self, module):
        """Yields each path that a module names: in a `use`, inline, or as a bare name that a glob brings in."""
        yield from (path for _, path in self.uses[module])
        yield from (path.split("::") for path in PATH.findall(self.code[module]))
        words = set(re.findall(r"\w+", self.code[module]))
        for glob in self.globs(module):
            yield from ([*glob, name] for name, _ in self.uses[self.owner(module, glob)] if name in words)

    def imports(self):
        """Returns `{file: {imported file: names}}`, without the imports between a module and its descendants."""
        graph = {file: {} for file in self.files.values()}
        for module, file in self.files.items():
            for path in self.paths(module):
                owner = self.owner(module, path)
                is_nested = owner[: len(module)] == module[: len(owner)]
                if not is_nested and self.files[owner] != file:
                    graph[file].setdefault(self.files[owner], set()).add(path[-1])
        return graph


def shortest_cycle(graph, start):
    """Returns the files of the shortest way from `start` back to it, or nothing."""
    ways = [[start]]
    seen = set()
    for way in ways:
        if start in graph[way[-1]]:
            return way
        unseen = sorted(graph[way[-1]].keys() - seen)
        seen.update(unseen)
        ways += [[*way, file] for file in unseen]
    return []


def cycles(root):
    """Describes the shortest cycle through each file of a crate, as a line for each import."""
    graph = Crate(root).imports()
    found = set()
    for start in graph:
        if way := shortest_cycle(graph, start):
            first = way.index(min(way))
            way = way[first:] + way[: first + 1]
            lines = [f"{a} -> {b}: {', '.join(sorted(graph[a][b]))}" for a, b in pairwise(way)]
            found.add("\n".join(lines))
    return sorted(found)


@pytest.mark.parametrize("root", ROOTS, ids=lambda root: str(root.relative_to(REPOSITORY)))
def test_no_files_import_each_other(root):
    if found := cycles(root):
        pytest.fail("\n\n".join(["These files import each other:", *found]), pytrace=False)


PLANTED = {
    "lib.rs": "mod a; mod b; mod c; pub use a::{First as Renamed, first};",
    "a.rs": "use crate::{b::{self, Second}}; pub struct First; pub fn first() {}",
    "b/mod.rs": "mod child; pub use child::Second; fn parent() { self::child::second() }",
    "b/child.rs": "use super::parent; pub struct Second; pub fn second() { super::super::c::third() }",
}


@pytest.mark.parametrize(
    ("last_file", "closing_name"),
    [
        ("use crate::a::First;", "First"),
        ("use crate::Renamed;", "Renamed"),
        ("fn third() { crate::first() }", "first"),
        ("use super::*; fn third() { first() }", "first"),
        ("mod inner { use super::super::a::First; }", "First"),
        ("#[cfg(test)] mod tests { fn a() {} } const QUOTE: char = '\"'; use crate::a::First;", "First"),
        ("#[cfg(test)] mod tests { use crate::a::First; }", None),
        ("#[test] fn check() { crate::first() }", None),
        ('const NAME: &str = "crate::first"; // See crate::first.', None),
    ],
)
def test_the_check_finds_a_planted_cycle_and_no_other(tmp_path, last_file, closing_name):
    (tmp_path / "b").mkdir()
    for name, text in {**PLANTED, "c.rs": last_file}.items():
        (tmp_path / name).write_text(text)
    cycle = f"a.rs -> b/child.rs: Second\nb/child.rs -> c.rs: third\nc.rs -> a.rs: {closing_name}"
    assert cycles(tmp_path / "lib.rs") == ([cycle] if closing_name else [])
