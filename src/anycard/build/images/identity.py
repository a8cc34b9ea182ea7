"""Tells an image that was built from this anycard from one that another version built."""

import hashlib

from anycard import resources

LABEL = "source"
SUFFIXES = (".py", ".cpp", ".h", ".hpp", ".patch")


def of_this_source() -> str:
    """A checkout's version number stays the same from one commit to the next, so we hash the code."""
    digest = hashlib.sha256()
    for folder in (
        resources.PACKAGE,
        resources.PACKAGE.with_name("anycard_engine"),
        resources.PATCHES,
    ):
        for file in sorted(folder.rglob("*")):
            # A wheel keeps the patches, which are hashed once, inside the package.
            if file.suffix in SUFFIXES and "data" not in file.relative_to(folder).parts:
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
