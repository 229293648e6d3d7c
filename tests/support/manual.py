"""Running the blocks of a page. Run as a script, this checks the slow ones too."""

import io
import os
import re
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from circuit_probe.cli.main import main

BLOCK = re.compile(
    r"(<!-- slow -->\n)?```(python|sh)\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL
)
DECIMAL = re.compile(r"(-?\d+\.\d+)")


def outputs(page, slow=False):
    """What each block prints, beside what the page shows under it."""
    names = {}
    for is_slow, language, code, shown in BLOCK.findall(page.read_text(encoding="utf-8")):
        if slow or not is_slow:
            with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as printed:
                if language == "python":
                    exec(compile(code, str(page), "exec"), names)
                else:
                    run_commands(code)
            if shown:
                printed.seek(0)
                yield printed.read(), shown


def run_commands(block):
    """Those that call circuit-probe, in this process."""
    for line in block.replace("\\\n", " ").splitlines():
        if (words := shlex.split(line, comments=True))[:1] == ["circuit-probe"]:
            try:
                main(words[1:])
            except SystemExit as stopped:
                assert not stopped.code, line


def agree(printed, shown):
    """Another processor can round a last digit the other way, and no more."""
    found, expected = DECIMAL.split(printed), DECIMAL.split(shown)
    if "#".join(found[::2]).split() != "#".join(expected[::2]).split():
        return False
    pairs = zip(found[1::2], expected[1::2], strict=True)
    return all(abs(float(a) - float(b)) < 1.5 * 0.1 ** len(b.split(".")[1]) for a, b in pairs)


if __name__ == "__main__":
    pages, wrong = [Path(name).resolve() for name in sys.argv[1:]], 0
    os.chdir(tempfile.mkdtemp())
    for page in pages:
        for printed, shown in outputs(page, slow=True):
            if not agree(printed, shown):
                wrong += 1
                print(f"{page.name} shows\n{shown}\nbut its code prints\n{printed}", flush=True)
    sys.exit(wrong)
