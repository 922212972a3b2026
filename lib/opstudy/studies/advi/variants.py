"""PyMC's environment, and a variant for each back end and order."""

import functools
import re

from opstudy import environments
from opstudy.environments import Environment
from opstudy.errors import UsageError, require_whole_number
from opstudy.spec import Variant
from opstudy.studies.advi import model

_PASTE = {
    "C back end": 'pm.fit(compile_kwargs={"mode": "CVM"})',
    "Numba": 'pm.fit(compile_kwargs={"mode": "NUMBA"})',
    "C order": "X = np.ascontiguousarray(X)  # before pm.Minibatch\n",
}


def require_settings(version: str, rows: list[int], iterations: int, budget: float) -> None:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", version):
        raise UsageError(f"pymc must be a version, such as 5.28.5, not {version!r}")
    require_whole_number("iterations", iterations, most=10**6)
    for count in rows:
        require_whole_number("rows", count, least=model.BATCH)
        if (needed := 7 * 8 * model.COLUMNS * count) > budget:  # each variant's model holds its own table
            raise UsageError(
                f"{count:,} rows need about {needed / 2**30:,.1f} GiB, over the memory budget of "
                f"{budget / 2**30:.3g} GiB; choose fewer or raise memory_gib"
            )


def install(version: str) -> Environment:
    return environments.with_packages("pymc", [f"pymc=={version}"], inherit=False)


def in_both_orders(environment: Environment) -> dict[str, Variant]:
    return {
        f"{back_end}, {order}": environment.variant(
            prepare=functools.partial(model.Steps, back_end, order),
            probe=model.Steps.profile,
            needs=["pymc", "pytensor"],
            paste=_PASTE.get(order, "") + _PASTE[back_end],
        )
        for back_end in model.BACK_ENDS
        for order in model.ORDERS
    }
