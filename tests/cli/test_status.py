from kvtransfer_services.cli import status
from kvtransfer_services.cli.router_client import RouterClient

HOSTILE = "[/bold]\x1b[2J\nforged"


def test_status_prints_a_peers_text_as_it_is_but_escaped(monkeypatch, capsys):
    worker = dict.fromkeys(("role", "address", "state", "reason"), HOSTILE)
    worker |= {"fingerprint": HOSTILE, "blocks_total": None}
    group = {"fingerprint": HOSTILE, "state": "ready", "prefill": [], "decode": []}
    seen = {"model": HOSTILE, "workers": [worker], "groups": [group], "requests": []}
    monkeypatch.setattr(RouterClient, "get", lambda *_: seen)
    status.status()
    shown = capsys.readouterr().out
    assert shown.count(r"[/bold]\x1b[2J\nforged") == 7 and "\x1b" not in shown
