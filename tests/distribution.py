"""Building the package as a user gets it, and running it away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def run(*command, cwd=None):
    """The standard output of a command that must succeed, and that cannot see the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=cwd, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_source(folder):
    """The working tree, less what git ignores: setuptools would reuse an earlier build's files."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def build(folder):
    """The sdist, and the wheel that is made from it. Needs no network."""
    code = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    run(sys.executable, "-c", code, cwd=copy_source(folder / "source"))
    [sdist] = folder.glob("*.tar.gz")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "wheel", *offline, sdist, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return sdist, wheel


def run_main_job(python, framework, folder):
    """Where the package that did the job is."""
    job = shutil.copy(ROOT / "tests" / "main_job.py", folder)
    return Path(run(python, job, framework, cwd=folder).strip())
