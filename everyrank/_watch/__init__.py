"""See what a process communicates, to explain hangs and to record timelines.

In a rank, ``hooks`` catches each operation, ``sites`` finds its line, and ``ledger`` numbers it and
checks it against the peers' on the ``board``. A ``monitor`` thread posts the rank's ``records`` on
a ``channel``. Anywhere else, a ``referee`` collects them and puts them to the ``judge``.
"""
