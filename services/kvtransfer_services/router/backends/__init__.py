"""How to send the prefill leg and the decode leg to each kind of engine. Start with `base`."""
