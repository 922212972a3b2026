"""The `opstudy` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from opstudy.errors import UsageError
from opstudy.run import startup

_FAILED, _REFUSED, _INTERRUPTED = 1, 2, 130
DIFF_CODES = {"passed": 0, "regression": 3, "too noisy": 4, "broken": 5}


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
    report.add_argument("--reuse", metavar="RUN", help="an earlier run; only what has changed since is measured")
    report.add_argument("-p", dest="settings", action="append", default=[], metavar="NAME=VALUE", help="a parameter")
    report.add_argument("--params", default="", metavar="'NAME=VALUE ...'", help="several parameters in one argument")
    report.add_argument(
        "--cluster", metavar="ADDRESS", help="run on every host of the Dask cluster with this scheduler"
    )
    report.set_defaults(command=_report)

    render = commands.add_parser("render", help="write a stored run's pages again, executing nothing")
    render.add_argument("runs", nargs="+", metavar="RUN", help="a run's name or folder; several stand side by side")
    render.set_defaults(command=_render)

    diff = commands.add_parser("diff", help="show what changed from one run to another, and write a page of it")
    diff.add_argument("before", metavar="A", help="the earlier run's name, or its folder")
    diff.add_argument("after", metavar="B", help="the later one's")
    diff.add_argument("--json", action="store_true", help="print JSON in place of text")
    diff.add_argument(
        "--fail-on", metavar="RULE", help="as in wrong,slower:10%%: exit 3 on a regression, 4 if too noisy, 5 if broken"
    )
    diff.set_defaults(command=_diff)

    new = commands.add_parser("new", help="write a notebook that runs as it is, to start a study from")
    new.add_argument("name", metavar="NAME", help="the study's name; the file is NAME.ipynb")
    new.add_argument("--from", dest="source", default="template", metavar="STUDY", help="a built-in study to copy")
    new.set_defaults(command=_new)

    doctor = commands.add_parser("doctor", help="show devices, versions and whatever would skew a timing")
    doctor.set_defaults(command=_doctor)
    return parser


def _report(arguments: argparse.Namespace) -> int:
    from opstudy.run import parameters, runs

    settings = parameters.split_settings(arguments.params) + arguments.settings
    request = (arguments.studies, arguments.preset, arguments.device, arguments.run, settings)
    if arguments.cluster is None:
        page, complete = runs.report(*request, arguments.reuse)
    elif arguments.reuse:
        raise UsageError("--reuse cannot be given with --cluster, since each host measures for itself")
    else:
        from opstudy.cluster import client

        page, complete = client.report(arguments.cluster, *request)
    print(page)
    return 0 if complete else _FAILED


def _render(arguments: argparse.Namespace) -> int:
    from opstudy import store
    from opstudy.diff import machines
    from opstudy.run import runs

    given = arguments.runs
    print(runs.render(given[0]) if len(given) == 1 else machines.render([store.locate(run) for run in given]))
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    from opstudy import store
    from opstudy.diff import command
    from opstudy.diff.comparing import Gate

    gate = None if arguments.fail_on is None else Gate.parse(arguments.fail_on)
    view, page = command.report(store.locate(arguments.before), store.locate(arguments.after), gate)
    print(view.as_json(page) if arguments.json else f"{view.as_text()}\n\n{page}")
    return DIFF_CODES[view.outcome] if gate else 0


def _new(arguments: argparse.Namespace) -> int:
    from opstudy.run import notebooks

    print(*notebooks.new(arguments.name, arguments.source), sep="\n")
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from opstudy.run import doctor

    print(doctor.report())
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    startup.skip_imports()
    startup.collect_less_often()
    try:
        arguments = _parser().parse_args(argv)
        return arguments.command(arguments)
    except (UsageError, OSError) as error:
        print("opstudy:", *str(error).splitlines(), file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
