"""Every public name has a docstring that a user can act on, and its example runs."""

import doctest
import inspect
import re
from functools import cached_property

import pandas as pd
import pytest

import circuit_probe as cp

DOCTEST_FLAGS = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS


def public_members(cls):
    """The methods and properties that this package gives a class, with those that it inherits."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("circuit_probe")]
    # The runner calls a pass's `on_...` methods, and `cp.Pass` explains them.
    inherited = vars(cp.Pass) if cp.Pass in cls.__mro__[1:] else ()
    for name, member in {k: v for base in ours for k, v in vars(base).items()}.items():
        member = getattr(member, "__func__", member)
        is_code = inspect.isfunction(member) or isinstance(member, property | cached_property)
        if is_code and not name.startswith("_") and name not in inherited:
            yield name, member


NAMES = {name: getattr(cp, name) for name in cp.__all__ if callable(getattr(cp, name))}
MEMBERS = {
    f"{name}.{member_name}": member
    for name, cls in NAMES.items()
    if inspect.isclass(cls)
    for member_name, member in public_members(cls)
}
PUBLIC = NAMES | MEMBERS


def section(docstring, *titles):
    """The indented lines under these headings."""
    heading = "|".join(titles)
    return "\n".join(re.findall(rf"^(?:{heading}):\n((?: +.*\n?|\n)+)", docstring, re.MULTILINE))


def missing_parts(thing):
    """What a function's or a class's docstring leaves unsaid, apart from an example."""
    docstring = inspect.getdoc(thing) or ""
    if not docstring:
        return ["a docstring"]
    if isinstance(thing, property | cached_property):
        return []
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isfunction(function):  # An exception has no constructor of its own.
        return []
    signature = inspect.signature(function)
    # An entry may explain several arguments at once, as in "first, second: Two tables."
    entries = re.findall(
        r"^ {4}([\w*][\w*, ]*): \S", section(docstring, "Args", "Attributes"), re.M
    )
    explained = {"self", "cls", *re.findall(r"\w+", " ".join(entries))}
    missing = [f"the argument {name}" for name in signature.parameters if name not in explained]
    returns_nothing = inspect.isclass(thing) or signature.return_annotation in (None, "None")
    if not returns_nothing and not section(docstring, "Returns", "Yields"):
        missing.append("Returns:")
    return missing


def has_example(name):
    """A method or a property may be shown in its class's example instead of its own."""
    owner, _, member = name.partition(".")
    own, of_class = (section(inspect.getdoc(PUBLIC[n]) or "", "Example") for n in (name, owner))
    return ">>>" in own or bool(member and re.search(rf"(\.|def ){member}\b", of_class))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_every_argument_the_result_and_an_example(name):
    missing = missing_parts(PUBLIC[name])
    if not has_example(name) and not isinstance(PUBLIC[name], property | cached_property):
        missing.append("Example:")
    assert not missing, f"The docstring of cp.{name} lacks: {', '.join(missing)}"


def test_a_docstring_that_leaves_something_out_is_caught():
    def scale(values, factor, *, clip=False) -> list:
        """Multiply by a factor.

        Args:
            values, clip: What is multiplied by the
                factor: and whether to clip it.
        """

    assert missing_parts(scale) == ["the argument factor", "Returns:"]


# A method that several classes inherit has its example run once.
WITH_EXAMPLES = {thing: name for name, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")}


@pytest.mark.parametrize("name", WITH_EXAMPLES.values())
def test_an_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"cp": cp}, name, None, 0)
    failures = []
    # Otherwise pandas would fit its tables to the terminal that runs the tests.
    with pd.option_context("display.width", 100, "display.max_columns", 20):
        doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS).run(
            example, out=failures.append
        )
    assert not failures, "".join(failures)
