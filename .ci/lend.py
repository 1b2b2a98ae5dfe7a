"""Usage: lend.py VENV NAME. Links NAME and all that it requires into VENV, to spare a second torch."""

import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def lend(requirement, site, seen):
    if str(requirement) in seen:
        return
    seen.add(str(requirement))
    distribution = next(metadata.distributions(name=requirement.name, path=[str(site)]), None)
    if distribution is None:
        distribution = metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():  # NVIDIA's distributions share one folder
                (site / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in ("", *requirement.extras)):
            lend(needed, site, seen)


if __name__ == "__main__":
    venv, name = sys.argv[1:]
    lend(Requirement(name), next(Path(venv).glob("lib/python*/site-packages")), set())
