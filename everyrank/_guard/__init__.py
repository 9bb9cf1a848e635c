"""Gather a running job's records, have them judged, and act on the verdict.

In each rank, ``matching`` holds back a call that differs from a peer's, and a ``monitor`` says
whether the rank can still move. Under ``launch`` the caller reads those reports, from ``outside``.
Other jobs are guarded from ``inside``, over a ``link`` to their store: a ``responder`` in each rank
answers the ``inquiry`` that one of them leads. ``ending`` ends a deadlock.
"""
