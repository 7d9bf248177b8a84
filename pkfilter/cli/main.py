"""Runs a command, and turns what a user can cause into a message and an exit status."""

import contextlib
import io
import os
import re
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from pkfilter.cli.parser import KEYWORDS, build_parser
from pkfilter.errors import PkfilterError

REFUSED, INTERRUPTED = 1, 130
_GRACE_SECONDS = 0.8
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: object, file: Any = None) -> None:
    """Prints to standard error by default. Control characters from a user's files do not reach the terminal."""
    print(_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text)), file=file or sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status of `pkfilter *arguments`. Standard output gets the result and nothing else."""
    arguments = sys.argv[1:] if arguments is None else arguments
    args, stdout = build_parser().parse_args(arguments or ["--help"]), sys.stdout
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            outcome = getattr(import_module("pkfilter.cli.commands"), args.command)(args)
        if args.json:
            print(outcome.as_json(), file=stdout)
        elif outcome.is_table:
            stdout.write(outcome.text)
        else:
            say(outcome.text, stdout)
        return outcome.status
    except PkfilterError as error:
        say(f"pkfilter {args.command}: {error}{_flags_for(str(error))}")
        return REFUSED
    except KeyboardInterrupt:
        resumes = " Run the same command again to go on from the checkpoint." if vars(args).get("checkpoint") else ""
        say(f"\nInterrupted.{resumes}")
        return INTERRUPTED


def _flags_for(message: str) -> str:
    """The library's messages name Python keywords."""
    named = [word for word in dict.fromkeys(re.findall(r"(?<![\w-])(\w+)=", message)) if word in KEYWORDS]
    hints = [f"On the command line, {word}= is {KEYWORDS[word]}." for word in named]
    hints += ["--endpoint keeps the samples of one DVID."] * ("several values of DVID" in message)
    return "".join(f"\n{hint}" for hint in hints)


def _stop_soon_after_interrupt() -> None:
    """Python sees Ctrl-C only between calls into compiled code, and a compiler's call can last many seconds."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())

    def watch() -> None:
        while reader.recv(1) != bytes([signal.SIGINT]):
            pass
        time.sleep(_GRACE_SECONDS)
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()


def run() -> NoReturn:
    """The process that the shell starts."""
    os.environ["MPLBACKEND"] = "Agg"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", newline="")  # CSV brings its own line ends
    _stop_soon_after_interrupt()
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:  # as in `pkfilter simulate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status)
