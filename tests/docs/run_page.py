"""Runs the examples of one Markdown page in order, in one namespace and the current folder.

`python` blocks must not raise, and `pycon` blocks must print what they show. Each line of an `sh`
block that starts with `lowbit` must succeed. A comment `<!-- needs: network -->` on the line before
a block leaves it out when offline, and `<!-- needs: TorchScript -->` where torch has dropped that.
"""

import doctest
import linecache
import re
import shlex
import subprocess
import sys
import types

from tests.versions import has_torchscript

BLOCK = re.compile(
    r"^(?P<online><!-- needs: network -->\n)?(?P<scripted><!-- needs: TorchScript -->\n)?"
    r"```(?P<kind>python|pycon|sh)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


def run(page, online):
    sys.modules["__main__"] = types.ModuleType("__main__")  # Where pickle looks for its classes.
    text, namespace = page.read_text(encoding="utf-8"), vars(sys.modules["__main__"])
    linecache.updatecache(str(page))  # TorchScript and tracebacks read a function's source.
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start("code"))
        if block["online"] and not online:
            continue
        if block["scripted"] and not has_torchscript():
            continue
        if block["kind"] == "sh":
            for command in re.findall(r"^lowbit .*", block["code"], re.MULTILINE):
                arguments = shlex.split(command, comments=True)
                subprocess.run([sys.executable, "-m", *arguments], check=True)
            continue
        if block["kind"] == "python":
            exec(compile("\n" * line + block["code"], str(page), "exec"), namespace)
            continue
        test = doctest.DocTestParser().get_doctest(block["code"], {}, page.name, str(page), line)
        test.globs = namespace
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        if runner.run(test, clear_globs=False).failed:
            sys.exit(1)
