"""`kvtransfer doctor`: what works here, and for what does not, why and what to change."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One row of the report. For what does not work, `detail` says why and what to change."""

    subject: str
    ok: bool
    detail: str
