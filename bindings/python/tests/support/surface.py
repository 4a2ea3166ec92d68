"""A package's public names and signatures, and whether they still serve each release's users."""

import argparse
import ast
import dataclasses
import inspect
import re
from inspect import Parameter

from support import releases

PROTOCOLS = ("__enter__", "__exit__")
# The library makes these, so their constructors are not public.
RESULTS = (
    *("Bucket", "Connection", "MatrixInfo", "OptimizerInfo", "ParamInfo", "RankInfo"),
    *("Request", "Route", "Step", "StepStats", "AlgorithmInfo", "StateInfo"),
)
# A `torch.optim.Optimizer` has this attribute, whether or not ours make a property of it.
INHERITED = ("param_groups",)
# The keys of these JSON objects are data, such as the names of axes.
BY_NAME = (".mesh", ".bandwidths", ".placements", ".strategies", ".versions")


def _keyword_takers():
    """For each class, the functions that take its methods' `**options` and `**state`."""
    from meshmuon._borrowing import state_arrays
    from meshmuon._mesh import describe_mesh
    from meshmuon._step_desc import describe_step

    steps = {"options": describe_step, "state": state_arrays}
    return {"Mesh": {"options": describe_mesh}, "Optimizer": steps, "Step": steps}


def _signature(function, takers=None):
    """As source text, without annotations, and with `**options` and `**state` spelled out."""
    parameters = list(inspect.signature(function).parameters.values())
    while takers and parameters and parameters[-1].kind is Parameter.VAR_KEYWORD:
        options = inspect.signature(takers[parameters.pop().name]).parameters.values()
        own = {parameter.name for parameter in parameters}
        parameters += [o for o in options if o.kind >= o.KEYWORD_ONLY and o.name not in own]
    text = str(inspect.Signature([p.replace(annotation=Parameter.empty) for p in parameters]))
    return re.sub(r"<class '([\w.]+)'>|<(factory)>", r"\1\2", text)


def _is_ours(kind):
    return kind.__module__.startswith("meshmuon")


def _class_lines(path, kind):
    taker = _keyword_takers().get(kind.__name__)
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    made_by_users = kind.__name__ not in RESULTS and not getattr(kind, "_is_protocol", False)
    if made_by_users and any("__init__" in vars(base) for base in ours):
        yield path + _signature(kind, taker)
    else:
        yield path
    for base in kind.__mro__[1:]:
        builtin = base.__module__ == "builtins" and base not in (object, BaseException, Exception)
        promised = base.__module__.startswith(("meshmuon", "torch.optim")) and _is_exported(base)
        if builtin or promised:
            yield f"{path} is a {base.__name__}"
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names -= {*INHERITED}
    for name in sorted(name for name in names if name[0] != "_" or name in PROTOCOLS):
        member = inspect.getattr_static(kind, name, None)
        if isinstance(member, classmethod):
            yield f"{path}.{name}{_signature(member.__func__, taker)}"
        elif inspect.isclass(member):
            yield from _class_lines(f"{path}.{name}", member)
        elif inspect.isfunction(member):
            yield f"{path}.{name}{_signature(member, taker)}"
        else:
            yield f"{path}.{name}"
        if isinstance(member, property) and member.fset:
            yield f"{path}.{name} can be set"


def _is_exported(kind):
    return "._" not in kind.__module__


def listing(package):
    lines = []
    for name in package.__all__:
        value = getattr(package, name)
        if inspect.isfunction(value):
            lines.append(name + _signature(value))
        elif inspect.isclass(value) and value.__module__ == package.__name__:
            lines += _class_lines(name, value)
        else:
            lines.append(name)
    return lines


def flags(parser, command="meshmuon"):
    """Each flag of a command, with whether it takes a value, and each of its choices."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags(inner, f"{command} {name}")
            continue
        for flag in action.option_strings or [action.metavar]:
            takes_value = action.option_strings and action.nargs != 0
            values = action.choices or ["VALUE" if takes_value else ""]
            yield from (f"{command} {flag} {value}".strip() for value in values)


def json_keys(value, path):
    """Every path of keys."""
    if isinstance(value, list):
        return {path + "[]"}.union(*(json_keys(item, path + "[]") for item in value))
    if isinstance(value, dict) and not path.endswith(BY_NAME):
        return {key for name, item in value.items() for key in json_keys(item, f"{path}.{name}")}
    return {path}


def _arguments(text):
    """Names by position, each name's default or None, those taken as keywords, and any stars."""
    found = ast.parse(f"def f({text}: ...").body[0].args
    positional = [argument.arg for argument in found.posonlyargs + found.args]
    keywords = [argument.arg for argument in found.args + found.kwonlyargs]
    values = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [argument.arg for argument in found.kwonlyargs]
    defaults = {name: v and ast.unparse(v) for name, v in zip(names, values, strict=True)}
    stars = {star for star, taken in (("*", found.vararg), ("**", found.kwarg)) if taken}
    return positional, defaults, set(keywords), stars


def _serves(new, old):
    """Whether every call that fits the old signature means the same under the new one."""
    positional, defaults, keywords, stars = _arguments(new)
    old_positional, old_defaults, old_keywords, old_stars = _arguments(old)
    return (
        positional[: len(old_positional)] == old_positional
        and ("*" not in old_stars or positional == old_positional)
        and keywords >= old_keywords
        and stars >= old_stars
        and all(value in (None, defaults.get(name)) for name, value in old_defaults.items())
        and all(value or name in old_defaults for name, value in defaults.items())
    )


def broken(promised, lines):
    """The promised lines that `lines` no longer keep."""
    lines = set(lines)
    signatures = dict(line.split("(", 1) for line in lines if "(" in line)

    def is_kept(line):
        name, _, old = line.partition("(")
        return name in signatures and _serves(signatures[name], old) if old else line in lines

    return [line for line in promised if not is_kept(line)]


def _promised(name, lines):
    """Each release, with its lines of the listing that has `lines` today."""
    listings = releases.frozen(f"{name}.txt", "".join(f"{line}\n" for line in lines).encode())
    return [(release, data.decode().splitlines()) for release, data in listings.items()]


def breaks(name, lines):
    """The lines of the listing `name`, in any release, that today's `lines` no longer keep."""
    lines = list(lines)
    promises = _promised(name, lines)
    return [f"{release}: {line}" for release, old in promises for line in broken(old, lines)]


def new_fields_without_defaults(package):
    """What a release pickled lacks the later fields, and finds their values only in its class."""
    kinds = {name: getattr(package, name) for name in package.__all__}
    for release, lines in _promised(package.__name__, listing(package)):
        known = {line.partition("(")[0] for line in lines}
        for name, kind in kinds.items():
            if dataclasses.is_dataclass(kind) and kind.__module__ == package.__name__:
                for field in dataclasses.fields(kind) if name in known else ():
                    if f"{name}.{field.name}" not in known and not hasattr(kind, field.name):
                        yield f"{release}: {name}.{field.name}"


def check(package):
    """For a package that only gathers its public names, and so shows no others."""
    assert breaks(package.__name__, listing(package)) == []
    assert list(new_fields_without_defaults(package)) == []
    exposed = {name for name, value in vars(package).items() if not inspect.ismodule(value)}
    assert {name for name in exposed if name[0] != "_"} <= set(package.__all__)
