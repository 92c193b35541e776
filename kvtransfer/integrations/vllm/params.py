"""`kv_transfer_params`: what passes from prefill's reply to decode's request.

A client can write anything there, so nothing in it is believed but a ticket, once that is checked.
"""

import base64
from typing import Any

from kvtransfer.client import Handoff
from kvtransfer.errors import InvalidTicketError
from kvtransfer.rpc.ticket import Ticket


def params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def ticket_of(request: Any) -> Ticket | None:
    params = params_of(request)
    if "ticket" not in params and not params.get("do_remote_prefill"):
        return None
    try:
        return Ticket.from_bytes(base64.b64decode(params["ticket"], validate=True))
    except (KeyError, TypeError, ValueError):
        raise InvalidTicketError(
            "kv_transfer_params has no ticket in base64; pass on what a prefill instance with "
            "this connector returned"
        ) from None


def reply(handoff: Handoff, ticket: Ticket | None) -> dict[str, Any]:
    params: dict[str, Any] = {"kv_transfer": dict(vars(handoff))}
    if ticket:
        text = base64.b64encode(bytes(ticket)).decode()
        params |= {"do_remote_prefill": True, "do_remote_decode": False, "ticket": text}
    return params
