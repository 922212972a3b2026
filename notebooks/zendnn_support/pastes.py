"""The code that a report gives for each variant. It is made from the notebook's functions, so it follows an edit."""

import opstudy
from zendnn_support.ways import Way

_FREEZING = """import torch._inductor.config
torch._inductor.config.freezing = True  # and compile and call under torch.no_grad()"""
_LOADING = """def load(name, loader=transformers.AutoModel):
    return loader.from_pretrained(
        name, dtype=torch.{dtype}, attn_implementation="{attention}"
    )"""
_REGISTERING = """transformers.AttentionInterface.register("{name}", {name})
masks = transformers.AttentionMaskInterface()
masks.register("{name}", masks["{masks}"])"""


def paste(way: Way) -> str:
    """Return code that runs as it is pasted. It is empty if one of the way's functions cannot stand alone."""
    functions = [function for function in (way.bmm, way.attention, way.compile, way.export) if callable(function)]
    definitions = opstudy.snippet(*functions)
    if functions and not definitions:
        return ""
    imports = _imports(way)
    other_lines = [line for line in definitions.splitlines() if line not in imports]
    code = "\n".join([*imports, *other_lines]).strip()
    if not way.is_for_models:
        return code
    loading = _model_loading(way)
    if not loading:
        return ""
    return f"{code}\n\n{loading}"


def _imports(way: Way) -> list[str]:
    imports = ["import torch"]
    if way.is_zentorch:
        imports.append("import zentorch  # install the release that matches your torch")
    if way.is_for_models:
        imports.append("import transformers")
    if way.mode != "eager":
        imports.append(_FREEZING)
    return imports


def _model_loading(way: Way) -> str:
    """Return code that loads a model with the way's attention. It is empty if that is a function without a name."""
    if isinstance(way.attention, str):
        return _LOADING.format(dtype=way.dtype, attention=way.attention)
    name = getattr(way.attention, "__name__", "")
    if not name.isidentifier():
        return ""
    return _REGISTERING.format(name=name, masks=way.masks) + "\n\n" + _LOADING.format(dtype=way.dtype, attention=name)
