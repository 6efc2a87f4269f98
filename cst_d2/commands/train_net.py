"""`python -m cst_d2.commands.train_net` runs train_net.py, from a checkout or from a wheel."""

import runpy

from cst_d2.utils.resources import IS_CHECKOUT, ROOT

if __name__ == "__main__":
    runpy.run_path(str(ROOT / ("train_net.py" if IS_CHECKOUT else "scripts/train_net.py")), run_name="__main__")
