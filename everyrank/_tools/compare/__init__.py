"""``everyrank compare``: does a script train on several ranks as it does on one?

``inside/`` records a run from within its processes. The rest starts runs and judges their records.
"""
