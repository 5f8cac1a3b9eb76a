"""`python -m benchmarks.release --help`."""

import io
import signal
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.bench import Bench
from benchmarks.captures import ROOT, Capture, captures_of_the_tests
from benchmarks.release import outputs, speed
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.demo.local_kafka import LocalKafka


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Run the source of COMMIT beside today's, with the libraries that are installed now."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@main.command("speed")
@click.argument("commit")
@click.option("--capture", "folder", type=click.Path(path_type=Path), help="A folder with prof/ and truth.csv.")
@click.option("--rounds", type=click.IntRange(min=1), default=15, help="Processes of each.")
def compare_speed(commit: str, folder: Path | None, rounds: int) -> None:
    """Time the worker and replay. The two sources take turns on one core."""
    with _checked_out(commit) as release, LocalKafka() as kafka:
        scratch = release.parent
        capture = Capture(folder) if folder else Capture.simulated(scratch / "capture", requests=2000)
        today = Bench(kafka.address, scratch, capture, runs=5, window_s=0)
        click.echo(speed.table([replace(today, release=release), today], rounds))


@main.command("results")
@click.argument("commit")
def compare_results(commit: str) -> None:
    """Replay each test capture, and list what today's files no longer say as the release's did."""
    with _checked_out(commit) as release:
        today = Bench("", release.parent, Capture.simulated(release.parent / "capture", requests=2), runs=1, window_s=0)
        for name, folder in captures_of_the_tests():
            old, new = today.new_path(), today.new_path()
            for bench, out in ((replace(today, release=release), old), (today, new)):
                bench.run(bench.command("replay", folder / "prof", "--out", out, *outputs.OPTIONS))
            click.echo(f"{name}: {'; '.join(outputs.differences(old, new)) or 'the same'}")


@contextmanager
def _checked_out(commit: str) -> Iterator[Path]:
    """Its source, without its own benchmarks, in a temporary folder."""
    found = subprocess.run(["git", "archive", "--end-of-options", commit], cwd=ROOT, capture_output=True, check=False)
    if found.returncode:
        raise click.ClickException(f"git has no source for {commit!r}: {found.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory(prefix="spanjoin-benchmark-") as scratch:
        with tarfile.open(fileobj=io.BytesIO(found.stdout)) as archive:
            source = [member for member in archive if not member.name.startswith(("benchmarks", "tests"))]
            archive.extractall(Path(scratch, "release"), source, filter="data")
        try:
            yield Path(scratch, "release")
        except UserError as error:
            raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
