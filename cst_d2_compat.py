"""Lets Detectron2 and fvcore run on today's PyTorch and NumPy, and without Detectron2's compiled extension.

Neither has had a release for years, and a few of their lines use names that their dependencies have dropped. `install`
adds an import hook that corrects those lines in memory, as their modules load. No file is changed, and neither is
PyTorch or NumPy.

The hook must be there before a script's first import of Detectron2, which may come before that of cst_d2. So
cst_d2.pth installs it when Python starts. For that reason this module lies outside the package, and imports only a few
quick modules of the standard library.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False  # importing `typing` would slow every start of Python
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import CodeType, ModuleType

EXTENSION = "detectron2._C"
HOW_TO_BUILD = (
    "To build them, run this where there is a C++ compiler: pip install --no-build-isolation --force-reinstall "
    "--no-deps git+https://github.com/facebookresearch/detectron2.git"
)

_NUMPY_ALIASES = {"np.int)": "int)", "np.int\n": "int\n", "np.float)": "float)", "np.str)": "str)"}
# For each module, the text to find in its source and the text to put there. Text that a version lacks is passed over.
CORRECTIONS = {
    # PyTorch has dropped TorchScript. These functions give the same results as plain Python.
    "fvcore.nn.focal_loss": {"torch.jit.script(": "("},
    "detectron2.modeling.box_regression": {"@torch.jit.script\n": "\n"},
    # PyTorch warns unless meshgrid is told the order that has always been its default.
    "detectron2.modeling.anchor_generator": {"(shifts_y, shifts_x)": '(shifts_y, shifts_x, indexing="ij")'},
    # NumPy has dropped its aliases of Python's types.
    "detectron2.data.build": _NUMPY_ALIASES,
    "detectron2.data.datasets.pascal_voc": _NUMPY_ALIASES,
    "detectron2.evaluation.sem_seg_evaluation": _NUMPY_ALIASES,
    # setuptools has dropped pkg_resources.
    "detectron2.model_zoo.model_zoo": {
        "import pkg_resources": "import importlib.resources",
        "pkg_resources.resource_filename": "(lambda package, name: str(importlib.resources.files(package) / name))",
    },
}

_OPERATORS_FROM_STAND_IN = {"torch.ops.detectron2.": '__import__("detectron2._C")._C.'}
# Further corrections for a Detectron2 that has no compiled extension.
CORRECTIONS_WITHOUT_EXTENSION = {
    # COCOEvaluator's quick path is compiled. pycocotools gives the same figures.
    "detectron2.evaluation.fast_eval_api": {
        "from detectron2 import _C": "COCOeval_opt = COCOeval",
        "class COCOeval_opt(": "class _CompiledCOCOeval(",
    },
    "detectron2.layers.nms": _OPERATORS_FROM_STAND_IN,
    "detectron2.layers.roi_align_rotated": _OPERATORS_FROM_STAND_IN,
    "detectron2.layers.rotated_boxes": _OPERATORS_FROM_STAND_IN,
    # The report on the environment must say that the extension is missing, and not fail on it.
    "detectron2.utils.collect_env": {"import detectron2._C as _C": "import detectron2._C as _C; _C.has_cuda()"},
}


class _CorrectingLoader(SourceFileLoader):
    """Loads a module from its source, with some text replaced. It neither reads nor writes bytecode."""

    def __init__(self, name: str, path: str, corrections: dict[str, str]) -> None:
        super().__init__(name, path)
        self.corrections = corrections

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_source(fullname) or ""
        for old_text, new_text in self.corrections.items():
            source = source.replace(old_text, new_text)
        return compile(source, self.path, "exec", dont_inherit=True)


def _missing_operator(name: str) -> Callable[..., None]:
    """Returns the stand-in for one function of the extension. Calling it raises an error that says what to do."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments: object, **options: object) -> None:
        raise ImportError(
            f"{name} is one of Detectron2's compiled operators, which cst_d2 does not need or install. {HOW_TO_BUILD}"
        )

    return refuse


class _ExtensionStandInLoader:
    """Loads the module that takes the place of Detectron2's compiled extension."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _missing_operator


class Detectron2Finder:
    """The import hook. It leaves every module that the tables above do not name to Python's own finders."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == EXTENSION and not _has_extension():
            return ModuleSpec(name, _ExtensionStandInLoader())  # type: ignore[arg-type]
        corrections = CORRECTIONS.get(name)
        if name in CORRECTIONS_WITHOUT_EXTENSION and not _has_extension():
            corrections = CORRECTIONS_WITHOUT_EXTENSION[name]
        if corrections is None:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _CorrectingLoader(name, spec.origin, corrections)
        return spec


def _has_extension() -> bool:
    """Says whether the Detectron2 that is being imported has a compiled extension for this Python."""
    return PathFinder.find_spec(EXTENSION, sys.modules["detectron2"].__path__) is not None


def install() -> None:
    """Adds the import hook to this process, unless it is there already."""
    if not any(isinstance(finder, Detectron2Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Detectron2Finder())
