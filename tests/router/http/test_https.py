import ssl

import httpx
import pytest

from kvtransfer import Trust
from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Address
from kvtransfer_services.cli.router_client import RouterClient
from kvtransfer_services.router.daemon import RouterServer
from kvtransfer_services.router.http.tls import pinned_context
from kvtransfer_services.router.settings import RouterSettings
from tests.certificates import Authority
from tests.waiting import wait_until


def ask(url, authority, certificate=None):
    tls = ssl.create_default_context(cafile=authority.ca)
    if certificate:
        tls.load_cert_chain(*certificate)
    body = {"prompt": "one two", "stream": True}
    return httpx.post(f"{url}/v1/completions", json=body, verify=tls, trust_env=False, timeout=60)


@pytest.mark.parametrize("mutual", [False, True])
def test_https_admits_whom_it_should(stage, tmp_path, mutual):
    ours, theirs = Authority(tmp_path), Authority(tmp_path, "theirs")
    files = dict(zip(("ssl_certfile", "ssl_keyfile"), ours.issue(), strict=True))
    decode = [stage.worker("decode").address]
    port, _ = stage.serve(decode=decode, ssl_ca_certs=ours.ca if mutual else None, **files)
    url, member = f"https://127.0.0.1:{port}", ours.issue() if mutual else None
    wait_until(lambda: ask(url, ours, member).text.endswith("[DONE]\n\n"))

    strangers = [(url.replace("https", "http"), ours), (url, theirs)]
    for stranger in strangers + [(url, ours), (url, ours, theirs.issue())] * mutual:
        with pytest.raises(httpx.TransportError):
            ask(*stranger)


def test_our_own_commands_reach_a_router_with_https_and_both_secrets(stage, tmp_path):
    files = Authority(tmp_path).issue("a.public.name")
    files = dict(zip(("ssl_certfile", "ssl_keyfile"), files, strict=True))
    decode = [stage.worker("decode", token="token").address]
    port, settings = stage.serve(decode=decode, api_key="key", trust=Trust("token"), **files)
    pinned = pinned_context(settings.ssl_certfile)
    client = RouterClient(Address("127.0.0.1", port), "key", settings.trust, pinned)
    wait_until(lambda: client.workers()[0]["state"] == "ready")
    assert next(client.complete("/v1/completions", {"prompt": "a"}))["choices"][0]["text"] == "a"


def test_files_that_cannot_work_are_named(model, tmp_path):
    authority = Authority(tmp_path)
    (cert, key), (_, other) = authority.issue(), authority.issue()
    for files, message in [
        ((cert, None, None), "together"),
        ((None, None, authority.ca), "needs --ssl-certfile"),
        ((cert, other, None), "a PEM certificate and its key"),
        ((cert, f"{key}.absent", None), "absent.*No such file"),
        ((cert, key, key), "--ssl-ca-certs .* must hold"),
    ]:
        given = dict(zip(("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"), files, strict=True))
        with pytest.raises(ConfigError, match=message):
            RouterServer(RouterSettings(model=model, **given))
