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
        # The workers' folder lasts as long as this object does.
        cleanup = contextlib.ExitStack()
        os.environ[ways.FOLDER_VARIABLE] = str(cleanup.enter_context(opstudy.scratch_folder()))
        weakref.finalize(self, cleanup.close)

        torch_release = torch.__version__.partition("+")[0]
        self._requirement = f"zentorch=={torch_release}.*"
        with_zentorch = environments.with_packages("zentorch", [self._requirement, _TRANSFORMERS])
        if with_zentorch.missing:  # the stock variants of the models can still run
            self._environment = environments.with_packages("transformers", [_TRANSFORMERS])
        else:
            self._environment = with_zentorch

        self.model_cases = models.with_short_cases(model_cases) if emulates_bfloat16() else model_cases
        self.models_missing = self._fetch_models()

        self.zentorch_missing = ""  # why it could not be installed or imported
        self.zentorch_version = ""
        self.cpu_support: dict[str, bool] = {}
        try:
            self.zentorch_version, self.cpu_support = with_zentorch.call(proof.version_and_support)
        except RuntimeError as error:
            self.zentorch_missing = _one_line(error)

    def _fetch_models(self) -> dict[str, str]:
        """Download the models, and return the reason for each one that could not be loaded."""
        try:
            return self._environment.call(models.fetch, self.model_cases)
        except RuntimeError as error:
            return {case["model"]: _one_line(error) for case in self.model_cases}

    @property
    def runs_bfloat16(self) -> bool:
        """Whether ZenDNN's bfloat16 code, its attention and its compile back end can run here."""
        return bool(self.cpu_support) and all(self.cpu_support.values())

    def operation_variants(self, ways_by_name: Mapping[str, Way]) -> dict[str, Variant]:
        """Return variants of bmm and attention. One whose name starts with "zentorch" is timed only with proof."""
        _forget_packages()
        variants = {}
        for name, unnamed_way in ways_by_name.items():
            way = replace(unnamed_way, name=name)
            probe = operations.probe if way.is_zentorch else None
            variants[name] = self._variant(way, partial(operations.prepare, way), probe)
        return variants

    def model_variants(
        self, ways_by_name: Mapping[str, Way], dtype: str, eager_only: Sequence[str] = ()
    ) -> dict[str, Variant]:
        """Return variants of whole models, with the dtype added to each name. `eager_only` models are not compiled."""
        _forget_packages()
        limits = models.Limits(emulates_bfloat16(), eager_only, self.models_missing)
        variants = {}
        for name, unnamed_way in ways_by_name.items():
            way = replace(unnamed_way, name=f"{name}, {dtype}", dtype=dtype)
            variants[way.name] = self._variant(way, partial(models.prepare, way, limits), partial(models.probe, way))
        return variants

    def _variant(self, way: Way, prepare: Function, probe: Function | None) -> Variant:
        if way.is_zentorch and self.zentorch_missing:  # the notebook gives the details once
            return environments.unavailable(f"{self._requirement} could not be installed or imported")
        needs = []
        advice = ""
        if way.is_for_models:
            needs.append("transformers")
        if way.is_zentorch:
            needs.append("zentorch")
            # With advice, a card compares zentorch with its stock twin, and so credits it with no gain of bfloat16's.
            advice = "Use zentorch"
        options: dict[str, Any] = {
            "prepare": prepare,
            "probe": probe,
            "env": _variables(way),
            "needs": needs,
            "paste": pastes.paste(way),
            "advice": advice,
        }
        if self._environment.missing and not needs:  # stock bmm and attention can do without it
            return Variant(**options)
        return self._environment.variant(**options)


def _variables(way: Way) -> dict[str, str]:
    """Return the environment variables of the way's workers."""
    # zentorch's back end changes Inductor for good, and its cache key misses most of zentorch's code.
    rewrites_graphs = way.is_zentorch and way.mode != "eager"
    return {
        ways.CACHE_VARIABLE: "zentorch" if rewrites_graphs else "stock",
        "TORCHINDUCTOR_FREEZING": "1",  # both pack weights ahead of time only with this
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # spares each worker seconds of trial builds
    }


def _forget_packages() -> None:
    """Delete the exported programs, since one may come from a function that has been edited since."""
    for package in ways.folder().glob("*.pt2"):
        package.unlink()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
