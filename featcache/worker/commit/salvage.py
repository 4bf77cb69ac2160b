"""Commits the journals of dead workers, in a process that runs none of the job and so does not die as they did."""

from __future__ import annotations

import os
import shutil

from featcache.storage.local import TEMPORARY
from featcache.worker.commit.journal import Step, read_journal
from featcache.worker.commit.outbox import Outbox
from featcache.worker.listing import ListedSample
from featcache.worker.mode import Surroundings
from featcache.worker.protocol import WRITE, Work, Writing


def salvage(around: Surroundings, target: Writing) -> None:
    around.slot.stage = WRITE
    outbox = Outbox(around, target)
    work = None
    for path, end in target.journals:
        for kind, entry, details in read_journal(path, end):
            around.slot.step += 1
            if kind == Step.STAGED and os.path.basename(details).startswith(TEMPORARY):
                shutil.rmtree(details, ignore_errors=True)
            if kind in (Step.STAGED, Step.END):
                continue
            name, key, tags, *rest = details
            stamp = entry.revision, entry.origin, entry.size, entry.change_token
            named = Work(0, name, None, False, *stamp, retags=entry.retags)
            if work != named or work is None:  # the outbox knows an input's samples by their having one Work
                work = named
            sample = ListedSample(entry.listed - 1, entry.listing, entry.pairing, key, tags, None)
            if kind == Step.ROW:
                outbox.add(work, sample, *rest)
            elif kind == Step.TAGS:
                outbox.add_tags(work, sample)
            elif kind == Step.LEFT_OUT:
                producer, cause, failed = rest
                outbox.leave_out(work, sample, producer, cause, failed=failed)
            elif kind == Step.CLOSED:
                outbox.close(work, sample)
            else:
                outbox.fail(work, *rest)
        work = None  # another journal may have an earlier part of the same input
    outbox.seal()
