"""Reading the files of a scan into its journal."""

import os
from collections.abc import Generator
from contextlib import closing
from functools import partial

from trainvet.commands.scan.journal import Journal
from trainvet.commands.scan.records import Options, Record, contents_line, error_in, error_line
from trainvet.core import errors
from trainvet.core.errors import NetworkError, TrainvetError
from trainvet.core.storage import FileInfo
from trainvet.core.urls import MAX_CONSECUTIVE_FAILURES, file_name, is_url
from trainvet.parallel.cluster import CLUSTER
from trainvet.parallel.files import map_files
from trainvet.parallel.tasks import Progress
from trainvet.sources import has_tensor_suffix

_MIN_FILES_PER_PROCESS = 4  # fewer are read sooner by threads within each file


def read_records(
    journal: Journal, processes: int, progress: Progress | None
) -> Generator[Record, None, None]:
    """Read the files that the journal has no valid record of, and yield all records in order.

    Each comes as soon as those before it have, so the caller merges while the workers read.
    """
    records = iter(journal)
    indices = journal.missing()
    files = [journal.files[index] for index in indices]
    if is_remote := CLUSTER.get() is not None:
        files = [f if is_url(f.path) else f._replace(path=os.path.abspath(f.path)) for f in files]
    read = partial(read_file, options=journal.options, is_remote=is_remote)
    processes = min(processes, len(files) // _MIN_FILES_PER_PROCESS)
    has_urls = any(is_url(file.path) for file in files)
    done, total, failures, ready = 0, sum(file.size for file in files), 0, 0
    with closing(map_files(read, files, processes, has_urls, lambda file: file.size)) as lines:
        for position, line in lines:
            index, file = indices[position], files[position]
            if isinstance(line, TrainvetError):
                line = error_line(file, journal.options, line)
            journal.add(index, line)
            done += file.size
            if progress:
                progress(done, total)
            if not isinstance(error := error_in(line), NetworkError):
                failures = 0
            elif index not in journal.failed_before:  # or a rerun would stop at the same files
                failures += 1
                if failures == MAX_CONSECUTIVE_FAILURES:
                    stop = f"{failures} files in a row failed, so the scan has stopped"
                    hint = f"{error.hint} With --journal, it resumes from here."
                    raise NetworkError(f"{error.message}; {stop}", hint, journal.files[index].path)
            while journal.has(ready):
                yield next(records)
                ready += 1
    yield from records


def read_file(file: FileInfo, options: Options, is_remote: bool) -> bytes:
    """Return the file's line for the journal. `is_remote` is true on a cluster's worker."""
    if is_remote and file.version and not is_url(file.path) and not os.path.exists(file.path):
        hint = "Workers must see the files at the same paths, or be given URLs."
        return error_line(file, options, NetworkError("on a worker, there is no such file", hint))
    try:
        return contents_line(file, options)
    except errors.UsageError:
        raise
    except TrainvetError as error:
        is_named = type(error) is errors.UnsupportedError  # a valid file of a format not read
        is_unknown = isinstance(error, errors.UnsupportedError)
        is_other = is_named or (is_unknown and not has_tensor_suffix(file_name(file.path)))
        return error_line(file, options, error, other=is_other)
    except Exception as error:  # a bug in trainvet should not lose the other files' results
        hint = "This is a bug in trainvet. Please report it, with what `show --traceback` prints."
        failure = errors.shortage(error) or errors.InternalError(f"unexpected {error!r}", hint)
        return error_line(file, options, failure)
