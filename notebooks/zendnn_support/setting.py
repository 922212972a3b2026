"""In the notebook: install the libraries, fetch the models, and put each variant in the right kind of worker."""

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import opstudy
from opstudy import Variant, environments
from zendnn_support import models, operations, pastes, proof, ways
from zendnn_support.ways import Function, Way

_TRANSFORMERS = "transformers>=5,<6"


def emulates_bfloat16() -> bool:
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Setting:
    """What this machine has. Making one installs the libraries and downloads the models, the first time."""

    def __init__(self, model_cases: list[models.Case]) -> None:
        cleanup = contextlib.ExitStack()
        os.environ[ways.FOLDER_VARIABLE] = str(cleanup.enter_context(opstudy.scratch_folder()))
        weakref.finalize(self, cleanup.close)

        self._release = f"zentorch=={torch.__version__.partition('+')[0]}.*"
        self._environment = with_zentorch = environments.with_packages("zentorch", [self._release, _TRANSFORMERS])
        if with_zentorch.missing:
            self._environment = environments.with_packages("transformers", [_TRANSFORMERS])
        self.model_cases = models.with_short_cases(model_cases) if emulates_bfloat16() else model_cases
        self.zentorch_missing, self.zentorch_version, self.cpu_support = "", "", {}
        try:
            self.models_missing = self._environment.call(models.fetch, self.model_cases)
        except RuntimeError as error:
            self.models_missing = {case["model"]: _one_line(error) for case in self.model_cases}
        try:
            self.zentorch_version, self.cpu_support = with_zentorch.call(proof.version_and_support)
        except RuntimeError as error:
            self.zentorch_missing = _one_line(error)

    @property
    def runs_bfloat16(self) -> bool:
        """Whether ZenDNN's bfloat16 code, its attention and its compile back end can run here."""
        return bool(self.cpu_support) and all(self.cpu_support.values())

    def operation_variants(self, named: Mapping[str, Way]) -> dict[str, Variant]:
        """Variants of bmm and attention. One whose name starts with "zentorch" is timed only with proof."""
        _forget_packages()
        variants = {}
        for name, given in named.items():
            way = replace(given, name=name)
            probe = operations.probe if way.is_zentorch else None
            variants[name] = self._variant(way, partial(operations.prepare, way), probe)
        return variants

    def model_variants(
        self, named: Mapping[str, Way], dtype: str, eager_only: Sequence[str] = ()
    ) -> dict[str, Variant]:
        """Variants of whole models, with the dtype added to each name. The models in `eager_only` are not compiled."""
        _forget_packages()
        limits = models.Limits(emulates_bfloat16(), eager_only, self.models_missing)
        variants = {}
        for name, given in named.items():
            way = replace(given, name=f"{name}, {dtype}", dtype=dtype)
            variants[way.name] = self._variant(way, partial(models.prepare, way, limits), partial(models.probe, way))
        return variants

    def _variant(self, way: Way, prepare: Function, probe: Function | None) -> Variant:
        if way.is_zentorch and self.zentorch_missing:  # the notebook gives the details once
            return environments.unavailable(f"{self._release} could not be installed or imported")
        # zentorch's back end changes Inductor for good, and its cache key misses most of its own code.
        rewrites = way.is_zentorch and way.mode != "eager"
        variables = {
            ways.CACHE_VARIABLE: "zentorch" if rewrites else "stock",
            "TORCHINDUCTOR_FREEZING": "1",  # both pack weights ahead of time only with this
            "TORCHINDUCTOR_VEC_ISA_OK": "1",  # spares each worker seconds of trial builds
        }
        needs = ["transformers"] * bool(way.dtype) + ["zentorch"] * way.is_zentorch
        options: dict[str, Any] = {"prepare": prepare, "probe": probe, "env": variables, "needs": needs}
        # With advice, a card holds zentorch against its stock twin, and so credits it with no gain of bfloat16's.
        options |= {"paste": pastes.paste(way), "advice": "Use zentorch" * way.is_zentorch}
        if self._environment.missing and not needs:  # stock bmm and attention can do without it
            return Variant(**options)
        return self._environment.variant(**options)


def _forget_packages() -> None:
    """An exported program may come from a function that has been edited since."""
    for package in ways.folder().glob("*.pt2"):
        package.unlink()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
