"""The `opstudy` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from opstudy.errors import UsageError

_FAILED, _REFUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="opstudy", description="Which way is right, which is fastest, and how sure is that?")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    report = commands.add_parser("report", help="run studies, store their results and write the pages")
    report.add_argument("studies", nargs="*", metavar="STUDY", help="a study's name, or a path to a notebook")
    report.add_argument("--preset", default="quick", help="smoke, quick (the default) or full")
    report.add_argument("--device", default="cpu", help="cpu (the default), cuda, hpu, xpu or mps, as in cuda:1")
    report.add_argument("--run", help="a name for the run; an existing run gets the studies that it lacks")
    report.add_argument("-p", dest="settings", action="append", default=[], metavar="NAME=VALUE", help="a parameter")
    report.add_argument("--params", default="", metavar="'NAME=VALUE ...'", help="several parameters in one argument")
    report.set_defaults(command=_report)

    render = commands.add_parser("render", help="write a stored run's pages again, executing nothing")
    render.add_argument("run", metavar="RUN", help="a run's name, or its folder")
    render.set_defaults(command=_render)

    doctor = commands.add_parser("doctor", help="show devices, versions and whatever would skew a timing")
    doctor.set_defaults(command=_doctor)
    return parser


def _report(arguments: argparse.Namespace) -> int:
    from opstudy.report import notebooks, runs

    settings = notebooks.split_settings(arguments.params) + arguments.settings
    page, complete = runs.report(arguments.studies, arguments.preset, arguments.device, arguments.run, settings)
    print(page)
    return 0 if complete else _FAILED


def _render(arguments: argparse.Namespace) -> int:
    from opstudy.report import runs

    print(runs.render(arguments.run))
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from opstudy import doctor

    print(doctor.report())
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        arguments = _parser().parse_args(argv)
        return arguments.command(arguments)
    except (UsageError, OSError) as error:
        print("opstudy:", *str(error).splitlines(), file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
