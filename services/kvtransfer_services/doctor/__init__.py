"""`kvtransfer doctor`: what works here, and for what does not, why and what to change."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str
