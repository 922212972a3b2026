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
    """Code that runs as it is pasted. It is empty if one of the functions cannot stand alone."""
    functions = [each for each in (way.bmm, way.attention, way.compile, way.export) if callable(each)]
    definitions = opstudy.snippet(*functions)
    if functions and not definitions:
        return ""
    imports = ["import torch"]
    if way.is_zentorch:
        imports.append("import zentorch  # install the release that matches your torch")
    if way.dtype:
        imports.append("import transformers")
    if way.mode != "eager":
        imports.append(_FREEZING)
    rest = "\n".join(line for line in definitions.splitlines() if line not in imports)
    parts = ["\n".join([*imports, rest]).strip()]
    if way.dtype:
        attention = way.attention
        if not isinstance(attention, str):
            if not (attention := getattr(attention, "__name__", "")).isidentifier():
                return ""
            parts.append(_REGISTERING.format(name=attention, masks=way.masks))
        parts.append(_LOADING.format(dtype=way.dtype, attention=attention))
    return "\n\n".join(parts)
