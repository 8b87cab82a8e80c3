"""Part of `make lint`: imports go one way, private things stay private, and a statement does one thing."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A module may import from its own layer, and from those listed before it.
LAYERS = [
    "__init__ console program run_folder",
    "tasks.built_in",  # the options read its recipes
    "config",
    "command edits model collate sampler core",
    "fast plan variants objective",
    "ranks",
    "chat",
    "models",
    "data",
    "rewards",
    "episodes",
    "tasks supervised policy",
    "report",
    "checkpoints",
    "journal",
    "logged explain",
    "grpo",
    "__main__ audit diff export generate lab",
]
LAYER = {name: n for n, names in enumerate(LAYERS) for name in names.split()}
REFERENCE = ["grpo", "model", "sampler", "collate"]
# Python's and PyTorch's own, which have no public spelling.
NOT_OURS = "_replace _asdict _fields _exit _version _modules _linear_pointwise _reorder_linear_weight".split()
# The twins subclass the decoder's layers.
SHARED_WITH_TWINS = ["_Attention", "_Block", "_Positions"]


def sources():
    """Each module's text, under a name such as `data.files` or `grpo`."""
    paths = {}
    for path in (ROOT / "plaingrpo").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT / "plaingrpo").with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    return {name: path.read_text("utf-8") for name, path in paths.items()}


def reference():
    return {f"{name}.py": (ROOT / f"{name}.py").read_text("utf-8") for name in REFERENCE}


def imported(text, modules):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), "imports are absolute"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, _, name in ((start + alias.name).partition(".") for alias in node.names):
                if package == "plaingrpo" and not name.startswith("reference."):
                    yield name if name in modules else name.rpartition(".")[0] or "__init__"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_imports(name, tree):
    """Another file's `_name`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("plaingrpo"):
            for alias in node.names:
                is_for_twins = name.startswith("fast.") and alias.name in SHARED_WITH_TWINS
                if is_private(alias.name) and not is_for_twins:
                    yield node, f"imports {node.module}.{alias.name}, which is private"


def private_attributes(tree):
    """A class may read its own, also on another of its instances."""
    own = set()
    for kind in ast.walk(tree):
        if isinstance(kind, ast.ClassDef):
            nodes = [node for node in ast.walk(kind) if isinstance(node, ast.Attribute)]
            names = {node.attr for node in nodes if ast.unparse(node.value) in ("self", "cls", "super()")}
            own.update(node for node in nodes if node.attr in names)
    for node in ast.walk(tree):
        is_foreign = isinstance(node, ast.Attribute) and node not in own
        if is_foreign and is_private(node.attr) and node.attr not in NOT_OURS:
            yield node, f"reads {ast.unparse(node)}, which is private"


def dense_statements(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.NamedExpr):
            yield node, "assigns inside an expression"
        if isinstance(node, ast.Assign):
            is_pairwise = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
            if is_pairwise:
                yield node, "has several assignments in one statement"


def style_faults(modules):
    for name, text in modules.items():
        tree = ast.parse(text)
        for node, fault in [*private_imports(name, tree), *private_attributes(tree), *dense_statements(tree)]:
            yield f"{name}, line {node.lineno}, {fault}"


def layer(module):
    return LAYER.get(module, LAYER[module.partition(".")[0]])


def faults(modules):
    # A room that offers its names on first use imports nothing itself.
    eager = {name: text for name, text in modules.items() if "= on_first_use(" not in text}
    graph = {name: set(imported(text, modules)) for name, text in eager.items()}
    for name, others in graph.items():
        for other in sorted(others):
            if layer(other) > layer(name):
                yield f"{name} imports {other}, which is in a higher layer"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these import each other in a circle: {', '.join(error.args[1])}"


if __name__ == "__main__":
    modules = sources()
    raise SystemExit("\n".join([*faults(modules), *style_faults(modules | reference())]) or None)
