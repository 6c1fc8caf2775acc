"""What the tests of the installed library and of the wheel share."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONSUMER = Path(__file__).with_name("consumer")
HEADER = (ROOT / "include" / "covey.h").read_text()
VERSION = ".".join(re.findall(r"#define COVEY_VERSION_\w+ (\d+)", HEADER))
EXPECTED_OUTPUT = f"{VERSION} 32"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
