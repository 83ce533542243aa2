"""Print pip constraints that hold each dependency at the lowest version that setup.py allows."""

import re
from pathlib import Path

SETUP = Path(__file__).resolve().parents[2] / "setup.py"


def floors(source):
    found = re.findall(r'"([\w.-]+)(?:\[[\w,]+\])?>=([\d.]+)', source)
    return [f"{name}=={version}" for name, version in found]


if __name__ == "__main__":
    print(*floors(SETUP.read_text(encoding="utf-8")), sep="\n")
