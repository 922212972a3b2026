"""The `opstudy` command. Each subcommand imports what it needs when it runs, so that the others start quickly."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from opstudy.errors import UsageError
from opstudy.run import startup

_SUCCEEDED, _FAILED, _REFUSED, _INTERRUPTED = 0, 1, 2, 130
DIFF_CODES = {"passed": 0, "regression": 3, "too noisy": 4, "broken": 5}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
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


class _Parser(argparse.ArgumentParser):
    """Reports a bad argument in one line, like any other mistake."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="opstudy", description="Which way is right, which is fastest, and how sure is that?")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _define_report(commands.add_parser("report", help="run studies, store their results and write the pages"))
    _define_render(commands.add_parser("render", help="write a stored run's pages again, executing nothing"))
    _define_diff(commands.add_parser("diff", help="show what changed from one run to another, and write a page of it"))
    _define_new(commands.add_parser("new", help="write a notebook that runs as it is, to start a study from"))
    _define_doctor(commands.add_parser("doctor", help="show devices, versions and whatever would skew a timing"))
    return parser


def _define_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="a study's name, or a path to a notebook")
    parser.add_argument("--preset", default="quick", help="smoke, quick (the default) or full")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, hpu, xpu or mps, as in cuda:1")
    parser.add_argument("--run", help="a name for the run; an existing run gets the studies that it lacks")
    parser.add_argument("--reuse", metavar="RUN", help="an earlier run; only what has changed since is timed again")
    parser.add_argument("-p", dest="settings", action="append", default=[], metavar="NAME=VALUE", help="a parameter")
    parser.add_argument("--params", default="", metavar="'NAME=VALUE ...'", help="several parameters in one argument")
    parser.add_argument(
        "--cluster", metavar="ADDRESS", help="run on every host of the Dask cluster with this scheduler"
    )
    parser.set_defaults(command=_report)


def _report(arguments: argparse.Namespace) -> int:
    from opstudy.run import parameters, runs

    settings = parameters.split_settings(arguments.params) + arguments.settings
    request = (arguments.studies, arguments.preset, arguments.device, arguments.run, settings)
    if arguments.cluster is None:
        page, is_complete = runs.report(*request, arguments.reuse)
    elif arguments.reuse:
        raise UsageError("--reuse cannot be given with --cluster, since each host measures for itself")
    else:
        from opstudy.cluster import client

        page, is_complete = client.report(arguments.cluster, *request)
    print(page)
    return _SUCCEEDED if is_complete else _FAILED


def _define_render(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's name or folder; several stand side by side")
    parser.set_defaults(command=_render)


def _render(arguments: argparse.Namespace) -> int:
    from opstudy import store
    from opstudy.diff import machines
    from opstudy.run import rendering

    if len(arguments.runs) == 1:
        page = rendering.render(arguments.runs[0])
    else:
        page = machines.render([store.locate(run) for run in arguments.runs])
    print(page)
    return _SUCCEEDED


def _define_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="the earlier run's name or folder")
    parser.add_argument("after", metavar="B", help="the later run's name or folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument(
        "--fail-on", metavar="RULE", help="as in wrong,slower:10%%: exit 3 on a regression, 4 if too noisy, 5 if broken"
    )
    parser.set_defaults(command=_diff)


def _diff(arguments: argparse.Namespace) -> int:
    from opstudy import store
    from opstudy.diff import command
    from opstudy.diff.gate import Gate

    gate = None if arguments.fail_on is None else Gate.parse(arguments.fail_on)
    view, page = command.report(store.locate(arguments.before), store.locate(arguments.after), gate)
    if arguments.json:
        print(view.as_json(page))
    else:
        print(f"{view.as_text()}\n\n{page}")
    return DIFF_CODES[view.outcome] if gate else _SUCCEEDED


def _define_new(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the study's name; the file is NAME.ipynb")
    parser.add_argument("--from", dest="source", default="template", metavar="STUDY", help="a built-in study to copy")
    parser.set_defaults(command=_new)


def _new(arguments: argparse.Namespace) -> int:
    from opstudy.run import notebooks

    print(*notebooks.new(arguments.name, arguments.source), sep="\n")
    return _SUCCEEDED


def _define_doctor(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_doctor)


def _doctor(_: argparse.Namespace) -> int:
    from opstudy.run import doctor

    print(doctor.report())
    return _SUCCEEDED
