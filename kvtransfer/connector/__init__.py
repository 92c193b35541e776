"""Offers, leases and pulls: the rules that keep a transfer from ever giving a wrong token."""

from kvtransfer.connector.connector import Connector
from kvtransfer.connector.reader.pull import Pull, Readers, Receipt
from kvtransfer.connector.source.service import Offer

__all__ = ["Connector", "Offer", "Pull", "Readers", "Receipt"]
