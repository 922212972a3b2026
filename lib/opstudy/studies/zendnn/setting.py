"""In the notebook: install the libraries, fetch the models, and put each variant in the right kind of worker."""

import contextlib
import json
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opstudy import environments
from opstudy.errors import require_choice
from opstudy.spec import Case, Function, Op, Variant
from opstudy.studies.zendnn import models, operations
from opstudy.studies.zendnn.modes import MODES, Way
from opstudy.system.privacy import scrub
from opstudy.system.processes import scratch_folder
from opstudy.system.progress import progress

_TRANSFORMERS = "transformers>=5,<6"
_ASK_ZENTORCH = """import json, zentorch
from opstudy.studies.zendnn import proof
print(json.dumps([zentorch.__version__, proof.cpu_support()]))"""
_FETCH = "import sys; from opstudy.studies.zendnn import models; models.fetch(*sys.argv[1:])"
_FROZEN = "# with TORCHINDUCTOR_FREEZING=1, under torch.no_grad()\n"
_EXPORT = "program = torch.export.export(model, inputs)\ntorch._inductor.aoti_compile_and_package(program"
_ZENTORCH_OPS = "import zentorch\ntorch.ops.zentorch.zentorch_bmm(a, b)\ntorch.ops.zentorch.zentorch_sdpa(q, k, v)[0]"
_OPERATION_PASTES = {
    "stock": "torch.bmm(a, b)\nF.scaled_dot_product_attention(q, k, v)",
    "stock compile": _FROZEN + "torch.compile(model, dynamic=False)",
    "stock export": _FROZEN + _EXPORT + ")",
    "zentorch": _ZENTORCH_OPS,
    "zentorch compile": _FROZEN + 'import zentorch\ntorch.compile(model, backend="zentorch", dynamic=False)',
    "zentorch export": f"{_ZENTORCH_OPS}\n# in the model, then:\n{_EXPORT})",
}
_MODEL_PASTES = _OPERATION_PASTES | {
    "stock": 'model.set_attn_implementation("sdpa")',
    "unfused": 'model.set_attn_implementation("eager")',
    "opstudy": "# as the model's attention\nfrom opstudy.kernels import safe_softmax\n"
    "safe_softmax(q @ k.mT, -1, mask=mask, scale=scale) @ v",
    "zentorch": "# as the model's attention\ntorch.ops.zentorch.zentorch_sdpa(q, k, v, attn_mask=mask, scale=scale)[0]",
    "zentorch export": _FROZEN
    + _EXPORT
    + ', inductor_configs={"joint_custom_post_pass": zentorch.export_optimize_pass})',
}


def emulates_bfloat16() -> bool:
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Setting:
    """What this machine has. Each `*_missing` is empty, or says why that part cannot be measured."""

    def __init__(self) -> None:
        release = f"zentorch=={torch.__version__.partition('+')[0]}.*"
        self._environment = environments.with_packages("zentorch", [release, _TRANSFORMERS])
        self.zentorch_missing, self.zentorch_version, self.cpu_support = "", "", {}
        try:
            self.zentorch_version, self.cpu_support = json.loads(self._last_line(_ASK_ZENTORCH))
        except RuntimeError as error:
            self.zentorch_missing = scrub(
                f"{release} could not be installed or imported: {' '.join(str(error).split())}"
            )
        if self._environment.missing:
            self._environment = environments.with_packages("transformers", [_TRANSFORMERS])
        self.models_missing: dict[str, str] = {}
        self.emulates_bfloat16 = emulates_bfloat16()

        cleanup = contextlib.ExitStack()
        self._folder = cleanup.enter_context(scratch_folder())
        weakref.finalize(self, cleanup.close)

    @property
    def runs_bfloat16(self) -> bool:
        """Whether ZenDNN's bfloat16 code and its compile back end can run here."""
        return bool(self.cpu_support) and all(self.cpu_support.values())

    @property
    def models_op(self) -> Op:
        return replace(models.OP, setup=partial(models.setup, self._folder))

    def fetch(self, cases: list[Case]) -> list[Case]:
        """Download the models, and return the cases that can run."""
        cases = models.with_short_cases(cases) if self.emulates_bfloat16 else cases
        try:
            with progress("fetching the models"):
                failures = json.loads(self._last_line(_FETCH, self._folder, json.dumps(cases))) if cases else {}
        except RuntimeError as error:
            failures = {case["model"]: " ".join(str(error).split()) for case in cases}
        self.models_missing = {name: scrub(reason) for name, reason in failures.items()}
        return [case for case in cases if case["model"] not in failures]

    def operation_variants(self, modes: Sequence[str]) -> dict[str, Variant]:
        ways = [Way("stock"), *(Way(library, mode) for mode in modes for library in ("stock", "zentorch"))]
        return {
            way.name: self._variant(
                way,
                partial(operations.prepare, way, self._folder),
                operations.probe if way.library == "zentorch" else None,
            )
            for way in ways
        }

    def model_variants(
        self, modes: Sequence[str], dtypes: Sequence[str], eager_only: Sequence[str] = ()
    ) -> dict[str, Variant]:
        """Stock float32 is the baseline. zentorch runs in `dtypes`, eagerly and in `modes`, each beside stock."""
        limits = models.Limits(self.emulates_bfloat16, eager_only)
        ways = [Way(library, dtype="float32") for library in ("stock", "unfused", "opstudy")]
        ways += [
            Way(library, mode, dtype)
            for dtype in dtypes
            for mode in ("eager", *modes)
            for library in ("stock", "zentorch")
        ]
        return {
            way.name: self._variant(way, partial(models.prepare, way, limits), partial(models.probe, way))
            for way in ways
        }

    def _variant(self, way: Way, prepare: Function, probe: Function | None) -> Variant:
        if way.library == "zentorch" and self.zentorch_missing:
            return environments.unavailable(self.zentorch_missing.partition(": ")[0])  # the page gives the rest once
        # zentorch's back end changes Inductor for good, and its cache key misses most of its own code.
        rewrites = way.library == "zentorch" and way.mode != "eager"
        variables = {
            "TORCHINDUCTOR_CACHE_DIR": str(self._folder / ("zentorch" if rewrites else "stock")),
            "TORCHINDUCTOR_FREEZING": "1",  # both pack weights ahead of time only with this
            "TORCHINDUCTOR_VEC_ISA_OK": "1",  # spares each worker seconds of trial builds
        }
        needs = ["transformers"] * bool(way.dtype) + ["zentorch"] * (way.library == "zentorch")
        options: dict[str, Any] = {"prepare": prepare, "probe": probe, "env": variables, "needs": needs}
        options["paste"] = (_MODEL_PASTES if way.dtype else _OPERATION_PASTES)[way.family]
        # Without the environment there are no models, and stock bmm and attention need nothing from it.
        return Variant(**options) if self._environment.missing else self._environment.variant(**options)

    def _last_line(self, code: str, *arguments: object) -> str:
        """Libraries may print too."""
        return self._environment.run(code, *arguments).splitlines()[-1]


def require_compiled_modes(modes: Sequence[str]) -> None:
    for mode in modes:
        require_choice("mode", mode, MODES[1:])
