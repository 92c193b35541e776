"""Offers, leases and pulls: the rules that keep a transfer from ever giving a wrong token."""

from kvtransfer.connector.connector import Connector
from kvtransfer.connector.offer import Offer
from kvtransfer.connector.pull import Pull, Readers, Receipt

__all__ = ["Connector", "Offer", "Pull", "Readers", "Receipt"]
