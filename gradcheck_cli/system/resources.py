"""Where the bundled kernels and configs lie."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout keeps them beside it.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

KERNELS_DIR = _ROOT / "kernels"
CONFIGS_DIR = _ROOT / "configs"
