"""The command as a process: what it imports, what a terminal gets, signals, and the wheel."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

import merlin_arrow as ma
from benchmarks.remote import ENVIRONMENT, KEY, REGION, SECRET, client, s3_server, upload
from tests.support import ROOT, write, write_ids

COMMAND = [sys.executable, "-m", "merlin_arrow"]
FRAMEWORKS = {"torch", "tensorflow", "jax", "pandas"}
ODD = "[red]a[/red] :smile: \x1b]0;title\x07\x9b2J\r\n\u202e"
SHOWN = r"[red]a[/red] :smile: \x1b]0;title\x07\x9b2J\r\n\u202e"


def environment(**more):
    return os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT), "TERM": "xterm"} | more


def run(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**variables))


@contextmanager
def on_terminal(*arguments, columns=300):
    """The process, and a function that reads its screen up to a text, or else to the end."""
    ours, theirs = pty.openpty()

    def read(until=None):
        data = b""
        with suppress(OSError):  # how a terminal ends
            while (until is None or until.encode() not in data) and (more := os.read(ours, 4096)):
                data += more
        return data.decode(errors="replace")

    command, env = [*COMMAND, *map(str, arguments)], environment(COLUMNS=str(columns))
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        try:
            yield process, read
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        (["--help"], {"rich", "pyarrow.parquet"}),
        (["backends"], {"pyarrow.parquet"}),
        (["schema", "show", ROOT / "schemas" / "clicks.json", "--json"], {"rich"}),
        (["inspect", ROOT / "tests" / "data" / "format-1" / "table.parquet"], set()),
    ],
)
def test_light_commands_import_little(arguments, unneeded):
    done = run(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +([\w.]+)$", done.stderr, re.MULTILINE))
    assert (done.returncode, "click" in imported) == (0, True)
    assert not imported & (unneeded | (FRAMEWORKS - {"pandas"}) | {"numba", "polars"})


def test_exit_codes_reach_the_shell(tmp_path):
    schemas = ROOT / "schemas"
    assert run("--version").stdout == f"merlin-arrow {ma.__version__}\n"
    assert (
        run("schema", "diff", schemas / "clicks.json", schemas / "movie_ratings.json").returncode
        == 1
    )
    assert run().returncode == 2
    done = run("schema", "show", tmp_path / "nowhere")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (3, "", 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["schema", "show", "DATA"],
        ["load", "DATA", "--no-shuffle"],
        pytest.param(["inspect", "DATA"], marks=pytest.mark.slow),
        pytest.param(["validate", "DATA"], marks=pytest.mark.slow),
        pytest.param(
            ["schema", "diff", "DATA", ROOT / "schemas/clicks.json"], marks=pytest.mark.slow
        ),
        pytest.param(["schema", "show", "DATA", ODD], marks=pytest.mark.slow),
    ],
)
def test_text_from_files_stays_text_on_a_terminal(tmp_path, arguments):
    column = ma.ColumnSchema(ODD, tags=ODD, properties={ODD: ODD, "domain": {"max": 0}})
    ma.write_parquet({ODD: [1, None]}, tmp_path / ODD.replace("/", ""), schema=[column])
    [folder] = tmp_path.iterdir()
    with on_terminal(*(folder if x == "DATA" else x for x in arguments)) as (_, read):
        screen = read()
    assert SHOWN in screen
    assert not any(
        x in screen
        for x in (
            "\x1b]",
            "\x07",
            "\x9b",
            "\u202e",
            "\N{SMILING FACE WITH OPEN MOUTH AND SMILING EYES}",
        )
    )


def test_names_survive_json_and_an_ascii_terminal(tmp_path):
    path = write(tmp_path / "a", {ODD: [1], "név": [2]})
    text = run("schema", "show", path, "--json").stdout
    assert text.isascii()
    assert [column["name"] for column in json.loads(text)["columns"]] == [ODD, "név"]
    assert r"n\xe9v" in run("schema", "show", path, PYTHONIOENCODING="ascii").stdout


def test_a_narrow_terminal_wraps_names_and_cuts_none(tmp_path):
    path = write(tmp_path / "a", {"Q" * 100: [1]})
    with on_terminal("schema", "show", path, columns=60) as (_, read):
        screen = re.sub(r"\x1b\[[\d;]*m", "", read())
    assert screen.count("Q") == 100
    assert max(map(len, screen.splitlines())) <= 60


@pytest.mark.slow
def test_long_work_shows_progress_and_stops_at_ctrl_c(tmp_path):
    write_ids(tmp_path, [5_000_000])
    with on_terminal("load", tmp_path, "--batch-size", 1, "--epochs", 1000) as (process, read):
        assert "Epoch 1" in read("%")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in read()
        assert process.wait() == 130


@pytest.mark.slow
def test_s3_urls_are_read_and_their_credentials_never_shown(tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with s3_server() as endpoint:
        upload(write_ids(tmp_path, [3, 4]), client(endpoint), "bucket/ids")
        options = f"scheme=http&endpoint_override={endpoint}&region={REGION}"
        found, missing = (
            run("--traceback", "validate", f"s3://{KEY}:{SECRET}@bucket/{name}?{options}")
            for name in ("ids", "nowhere")
        )
    assert found.stdout == "No problems in 7 rows.\n"
    assert "s3://bucket/nowhere" in missing.stderr
    assert "Secret" not in missing.stderr


@pytest.mark.slow
def test_the_wheels_script_runs_the_demo_without_any_framework(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "merlin_arrow", source / "merlin_arrow")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    for name in (*FRAMEWORKS, "tqdm", "ml_dtypes", "fsspec"):
        (site / f"{name}.py").write_text("raise ImportError('It is not required')")
    done = subprocess.run(
        [site / "bin" / "merlin-arrow", "demo", "--rows", "50000", "--json"],
        capture_output=True,
        cwd=tmp_path,
        env=environment(PYTHONPATH=str(site)),
    )
    assert (done.returncode, done.stderr) == (0, b"")
    first, *_, last = json.loads(done.stdout)["epochs"]
    assert last["loss"] < first["loss"]
