"""The source's side of a transfer: offers, and the leases behind them."""
