"""Watch a job from inside, where no process supervises it and ranks share only the job's store.

``startup`` and ``attach`` give each default group that a program makes a ``watcher``. Its ``desk``
answers questions over the ``link`` to the store, and its ``umpire`` asks them when ranks stall.
``compare`` checks calls before the backend gets them, and ``folder`` keeps what was found.
``joining`` speaks for ranks that don't meet, and ``ending`` ends a deadlock.
"""
