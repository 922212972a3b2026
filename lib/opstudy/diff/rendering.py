"""Fills this package's templates, which extend those of `show`."""

import functools
from typing import Any

import jinja2

from opstudy.show import markup, wording


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader("opstudy.diff"), jinja2.PackageLoader("opstudy.show")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "status": markup.status}
    environment.filters["unbroken"] = markup.unbroken
    return environment
