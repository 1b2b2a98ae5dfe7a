"""Lists the arrays of an HDF5 file, and the attributes that Keras writes.

It also runs as a script, which prints that list. The HDF5 library can crash or hang on a damaged file, so a
process of its own looks first.
"""

import json
import math
import os
import re
import sys
from typing import Any

MOST_OBJECTS = 200_000
_ATTRIBUTE = re.compile(r"(model_config|training_config|keras_version|backend|(layer|weight)_names\d*)")


def most_bytes(path: str) -> int:
    """What a file may unpack to. Trained weights hardly compress."""
    return (64 << 20) + 20 * os.path.getsize(path)


def _text(value: Any) -> Any:
    if getattr(value, "ndim", 0):
        return [_text(item) for item in value]
    return value.decode() if isinstance(value, bytes) else str(value)


def index(path: str) -> dict[str, Any]:
    """The attributes by group and the shapes by array, or under "refusal" why the file is not read."""
    import h5py

    groups: dict[str, Any] = {}
    shapes: dict[str, Any] = {}
    room = most_bytes(path)
    with h5py.File(path, "r", locking=False) as file:
        waiting = [("", file)]
        while waiting:
            start, group = waiting.pop()
            groups[start] = {key: _text(group.attrs[key]) for key in group.attrs if _ATTRIBUTE.fullmatch(key)}
            for key in group:
                name = f"{start}/{key}"
                if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                    return {"refusal": f"{name!r} is a link, which could lead to another file."}
                if len(groups) + len(shapes) + len(waiting) > MOST_OBJECTS or name.count("/") > 100:
                    return {"refusal": f"it has over {MOST_OBJECTS:,} entries, or groups over 100 deep."}
                if isinstance(item := group[key], h5py.Group):
                    waiting.append((name, item))
                elif item.is_virtual or item.external:
                    return {"refusal": f"the array {name!r} keeps its values in another file."}
                elif (room := room - math.prod(item.shape) * max(item.dtype.itemsize, 4)) < 0:
                    return {"refusal": "its arrays claim more than 20 times the file's size, plus 64 MB."}
                elif item.dtype.kind in "fiub":
                    shapes[name] = item.shape
                    if item.chunks:  # reading these follows more pointers, which may be damaged too
                        item[()]
    return {"groups": groups, "shapes": shapes}


if __name__ == "__main__":
    if sys.platform == "linux":  # a damaged length would have the library ask for gigabytes
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = (300 << 20) + most_bytes(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard < 0 else min(wanted, hard), hard))
    json.dump(index(sys.argv[1]), sys.stdout)
