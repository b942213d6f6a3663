"""Runs the rows of a stage of `gpu.py`, each under a time-out, and prints what they find."""

import signal
import textwrap
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

LOG_LINES = 40


@dataclass
class Rig:
    """What every row runs with."""

    binary: Path
    device: str
    gpus: int
    shapes: list[str]
    weights: list[str]
    patience: float
    scratch: Path
    # The logs of the servers and tools that the present row has used, which its failure shows.
    logs: set[Path] = field(default_factory=set)
    # What several rows share, such as a large model's server. It is released when their stage ends.
    shared: ExitStack = field(default_factory=ExitStack)


class Verdict(Enum):
    OK = "ok"
    FAILED = "FAILED"
    NOT_RUN = "not run"


class NotRun(Exception):
    """This machine lacks something that the row needs."""


class Failure(Exception):
    """The row cannot go on. The message says why, so no traceback is shown."""


class OutOfTime(BaseException):
    """The row's time is up. This is no `Exception`, which a library might catch and ignore."""


@dataclass(frozen=True)
class Finding:
    """A figure or a remark of a row. One that does not hold fails the row."""

    text: str
    holds: bool = True


@dataclass(frozen=True)
class Table:
    """Text that is printed below its row."""

    text: str


@dataclass(frozen=True)
class Row:
    name: str
    # It yields as it goes, so that a row that breaks off still shows the figures that it has.
    run: Callable[[], Iterable[Finding | Table]]
    seconds: float = 90


def at_most(name: str, found: float, limit: float) -> Finding:
    """A NaN does not hold."""
    holds = found <= limit
    return Finding(f"{name} {found:.3g} {'<=' if holds else 'EXCEEDS'} {limit:.3g}", holds)


def at_least(name: str, found: float, limit: float) -> Finding:
    holds = found >= limit
    return Finding(f"{name} {found:.3g} {'>=' if holds else 'IS BELOW'} {limit:.3g}", holds)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise OutOfTime(f"the row took more than {seconds:.0f} s")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def excerpt(log: Path) -> str:
    """A long log keeps both ends, since a tool's first error says the most and a server's last."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    if len(lines) > LOG_LINES:
        lines[LOG_LINES // 2 : -LOG_LINES // 2] = ["..."]
    return f"{log.name}:\n" + textwrap.indent("\n".join(lines) or "(empty)", "    ")


def run_row(rig: Rig, row: Row) -> tuple[Verdict, list[Finding], list[Table]]:
    findings: list[Finding] = []
    tables: list[Table] = []
    rig.logs.clear()
    try:
        with time_limit(row.seconds * rig.patience):
            for result in row.run():
                if isinstance(result, Table):
                    tables.append(result)
                else:
                    findings.append(result)
    except NotRun as reason:
        return Verdict.NOT_RUN, [Finding(str(reason))], []
    except (Failure, OutOfTime) as reason:
        findings.append(Finding(str(reason), holds=False))
    except Exception as error:
        findings.append(Finding(type(error).__name__, holds=False))
        tables.append(Table(traceback.format_exc()))
    if all(finding.holds for finding in findings):
        return Verdict.OK, findings, tables
    return Verdict.FAILED, findings, tables + [Table(excerpt(log)) for log in sorted(rig.logs)]


def run_stage(rig: Rig, stage: str, rows: list[Row], budget: float) -> Counter[Verdict]:
    print(f"\n## {stage}, with --device {rig.device}\n", flush=True)
    verdicts: Counter[Verdict] = Counter()
    name_width = max(len(row.name) for row in rows)
    stage_start = time.monotonic()
    with rig.shared:
        for row in rows:
            start = time.monotonic()
            if start - stage_start < budget:
                verdict, findings, tables = run_row(rig, row)
            else:
                verdict, findings, tables = Verdict.NOT_RUN, [Finding(f"the --budget of {budget:.0f} s is spent")], []
            verdicts[verdict] += 1
            seconds = time.monotonic() - start
            summary = "; ".join(finding.text for finding in findings)
            print(f"{row.name:{name_width}}  {verdict.value:7} {seconds:4.0f} s  {summary}", flush=True)
            for table in tables:
                print(f"\n{textwrap.indent(table.text, '    ')}\n", flush=True)
    return verdicts
