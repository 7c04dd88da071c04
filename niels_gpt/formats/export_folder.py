"""Puts an export in its place: only a whole one, and without losing anything that was there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from niels_gpt.common.console import log
from niels_gpt.common.storage import aside, exchange, locked, sync
from niels_gpt.runs.folder import Run
from niels_gpt.runtime.bundle import SUMS_FILE, format_sums, read_sums, sha256_file
from niels_gpt.runtime.errors import UserError, read_bytes

RECORD_FILE = "exported.sha256"  # in a run's folder: the hash of every file that was exported from it


def check_replaceable(out: Path, kind: str, signature: set[str]) -> None:
    """Refuse an `out` that is not new, empty, or an earlier export whose checksums list the files of `signature`."""
    if Path.cwd().is_relative_to(out.resolve()):
        raise UserError(f"{out} is, or holds, the working directory, and cannot be replaced. Choose another --out.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())) and not signature <= _listed(out):
        raise UserError(
            f"{out} exists and is not {kind} with its checksums, so it was left alone. Choose another --out."
        )


def write_sums(folder: Path) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    (folder / SUMS_FILE).write_bytes(format_sums(folder, files).encode())


@contextmanager
def replacing(out: Path, run: Run | None = None) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `out` if all goes well. `run` is where the model comes from."""
    out = out.resolve()
    workspace = out.with_name(f".{out.name}.export")  # a fixed name, so that the next export finds what a kill left
    new, old = workspace / "new", workspace / "old"
    with locked(workspace, "export", wait=False):
        try:
            _clear_up(new, old, out, run)
            new.mkdir()
            yield new
            for weights in new.rglob("*.safetensors"):  # the library lets only their owner read them
                shutil.copymode(new / SUMS_FILE, weights)
            for path in (*new.rglob("*"), new):
                sync(path)
            if run:
                _record(new, run)
            if out.exists():
                _carry_over(out, new)
                _swap(new, old, out)
            else:
                new.rename(out)
            sync(out.parent)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot write {out} ({error}), so nothing was replaced. Check the free disk space and the permissions."
            ) from None
        finally:
            _clear_up(new, old, out, run)
            with suppress(OSError):
                (workspace / ".export.lock").unlink()
                workspace.rmdir()


def _swap(new: Path, old: Path, out: Path) -> None:
    """Move `new` to `out`, and `out` to `old`. The earlier folder is never at `new`, which is deleted unseen."""
    if not exchange(new.rename(old), out):
        old.rename(new)
        out.rename(old)
        new.rename(out)


def _clear_up(new: Path, old: Path, out: Path, run: Run | None) -> None:
    """Delete `new`, and restore, keep or delete `old`. It is judged this late so that a last change counts too."""
    _delete(new)
    if not old.exists():
        return
    if not out.exists():  # the export ended between its two renames
        old.rename(out)
    elif precious := list(_irreplaceable(old, out, _recorded(run))):
        log(
            f"The earlier {out.name} is now {old.rename(aside(out))}, "
            f"since it holds files that were edited or are not known to come from this run: {_some(precious)}"
        )
    else:
        _delete(old.rename(new))


def _irreplaceable(old: Path, out: Path, recorded: set[str]) -> Iterator[Path]:
    """Yield the files of `old` that are neither in `out` too, nor untouched files that the run has exported."""
    for path in sorted(old.rglob("*")):
        name = path.relative_to(old)
        linked = (out / name).exists() and os.path.samestat(path.lstat(), (out / name).lstat())
        if linked or "__pycache__" in name.parts:
            continue
        content = _content(path)
        if content not in recorded and content != _content(out / name):
            yield name


def _content(path: Path) -> str:
    if path.is_symlink():
        return f"a link to {path.readlink()}"
    return sha256_file(path) if path.is_file() else "something else" if path.exists() else "nothing"


def _recorded(run: Run | None) -> set[str]:
    with suppress(UserError):
        return set(read_bytes(run.path / RECORD_FILE).decode(errors="replace").split()) if run else set()
    return set()


def _record(export: Path, run: Run) -> None:
    hashes = {*read_sums(export).values(), sha256_file(export / SUMS_FILE)} - _recorded(run)
    try:
        with (run.path / RECORD_FILE).open("a") as record:
            record.writelines(f"{digest}\n" for digest in sorted(hashes))
    except OSError as error:
        log(f"{run.path} cannot record this export ({error.strerror}), so a later one will move it aside.")


def _carry_over(out: Path, new: Path) -> None:
    """Link what the user added to `out` into `new`, unless the new export needs its name."""
    exported = _listed(out)

    def left_behind(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name == "__pycache__" or not stays(Path(folder, name).relative_to(out))]

    def stays(name: Path) -> bool:
        both_folders = (new / name).is_dir() and (out / name).is_dir() and not (out / name).is_symlink()
        return both_folders or not (name.as_posix() in exported or (new / name).exists())

    written = {*new.iterdir()}
    shutil.copytree(out, new, symlinks=True, ignore=left_behind, copy_function=_link, dirs_exist_ok=True)
    for folder, _, _ in os.walk(new):
        sync(Path(folder))
    if added := sorted(path.relative_to(new) for path in {*new.iterdir()} - written):
        log(f"What you added to {out.name} stays there: {_some(added)}")


def _link(source: str, target: str) -> None:
    """Make a hard link, which keeps what a program is still writing, or a copy where the file system has none."""
    try:
        os.link(source, target)
    except OSError:
        sync(Path(shutil.copy2(source, target)))


def _listed(folder: Path) -> set[str]:
    with suppress(UserError):
        return set(read_sums(folder))
    return set()


def _delete(folder: Path) -> None:
    if folder.exists():
        for inner, _, _ in os.walk(folder):
            Path(inner).chmod(0o700)  # the user may have added read-only folders
        shutil.rmtree(folder)


def _some(names: list[Path]) -> str:
    return ", ".join(map(str, names[:10])) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")
