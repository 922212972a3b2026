"""Environment variables that several parts of opstudy must know."""

import re

TABLE_FOLDER = "OPSTUDY_TABLE_FOLDER"  # where `opstudy.tables` leaves what it has read, for a command's other processes
_SESSION_VARIABLE = re.compile(
    r"_|(OLD)?PWD|SHLVL|LINES|COLUMNS|DISPLAY|WINDOWID|STY|HOSTNAME|(CLI|FORCE_)COLOR(_FORCE)?|COLORTERM|(GIT_)?PAGER"
    r"|(SSH|TERM|TMUX|XDG_SESSION|DBUS|VSCODE|JPY|JUPYTER|PYDEVD|PYTEST|SLURM|PBS|GITHUB|RUNNER|CI)(_\w+)?|PYTHONPATH"
    r"|MAKE(FLAGS|LEVEL|OVERRIDES|_TERMOUT|_TERMERR)|MFLAGS|MPLBACKEND|KMP_(DUPLICATE_LIB_OK|INIT_AT_FORK)"
    r"|OPSTUDY_(INTERPRETERS|KEEP_IN|REUSE_\w+|PROGRESS_FILE)"
)


def is_session_variable(name: str) -> bool:
    """Return whether a variable only describes the terminal, the batch job, or how opstudy was started."""
    return bool(_SESSION_VARIABLE.fullmatch(name))
