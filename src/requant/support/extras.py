"""Optional packages, which load on first use."""

from importlib.util import find_spec

from requant.support.errors import MissingExtraError


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def require(package: str, *, extra: str, purpose: str) -> None:
    """Call this before importing a module that needs `package`."""
    if not is_installed(package):
        raise MissingExtraError(
            f"{purpose} needs the package {package}, which is not installed.\n"
            f'In a clone of requant, run: pip install ".[{extra}]"'
        )


def require_framework(*packages: str, purpose: str) -> None:
    """A training framework is the user's own, in the version that they chose, and so no extra."""
    if missing := [package for package in packages if not is_installed(package)]:
        raise MissingExtraError(
            f"{purpose} needs {' and '.join(missing)}, which this Python does not have.\n"
            f"Install requant where you train, or run: pip install {' '.join(missing)}"
        )
