from cst_d2.planning.options import TrainOptions as Request  # noqa: F401
from cst_d2.planning.recording import record_start  # noqa: F401
