"""Run a command that starts Ray, such that Ray reaches nothing and nothing reaches it.

python -m benchmarks.isolated python script.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

NAMESPACE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ADDRESS": "local",  # never a cluster that is already running
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to 127.0.0.1, on Linux too
    "GLOO_SOCKET_IFNAME": "lo",
}


def has_namespaces() -> bool:
    if not shutil.which("unshare"):
        return False
    return not subprocess.run([*NAMESPACE, "true"], capture_output=True).returncode


def run(command: list[str], **options: Any) -> subprocess.CompletedProcess:
    """In a network namespace that has only loopback, where one can be made."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the metadata addresses of three clouds which one it is in,
        # even with usage statistics off and no dashboard.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        root = str(Path(__file__).parent.parent)
        env = os.environ | SETTINGS | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": root}
        return subprocess.run(NAMESPACE * has_namespaces() + command, env=env, **options)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
