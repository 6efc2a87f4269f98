"""Files that lie at the top of a checkout, and inside the package in a wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
IS_CHECKOUT = not (PACKAGE / "configs").is_dir()
ROOT = PACKAGE.parent if IS_CHECKOUT else PACKAGE
CONFIGS = ROOT / "configs"
