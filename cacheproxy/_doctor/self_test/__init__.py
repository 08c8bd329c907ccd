"""Does the user's bucket do what the daemon assumes? ``access``, ``listing``, ``reads`` and
``writes`` hold the checks, ``runner`` runs them, and ``redaction`` keeps names out of the report.

A check returns what it saw, or raises ``FailedError``, ``UncheckedError`` or the origin's error.
"""
