"""TRL's tests of whether a package is installed."""

import importlib.util

PACKAGES = (
    *("deepspeed", "harbor", "jmespath", "liger_kernel", "math_verify"),
    *("mergekit", "openreward", "requests", "rich", "vllm", "weave"),
)


def is_available(package: str, min_version: str | None = None) -> bool:
    if importlib.util.find_spec(package) is None:
        return False
    if min_version is None:
        return True
    from importlib.metadata import version  # slow to import, and `import covey` comes through here

    from packaging.version import Version

    return Version(version(package)) >= Version(min_version)
