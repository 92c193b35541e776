"""The benchmark's instances, and the ways in which a request can go through them."""

import http.client
import json
import re
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

from kvtransfer import Connector, PagedCache
from kvtransfer.client.values import CALL_FIELD, EARLY_FIELD
from tests.adapter.router_side import RouterSide
from tests.vllm.instances import free_ports
from tests.waiting import wait_until

NIXL = "NixlConnector"


def nixl_instance(make, role, **env):
    side_channel = {"HOST": "127.0.0.1", "PORT": str(free_ports())}
    env |= {f"VLLM_NIXL_SIDE_CHANNEL_{key}": value for key, value in side_channel.items()}
    connector = {"kv_connector": NIXL, "kv_connector_module_path": "tests.vllm_gpu.tuned_nixl"}
    return make(role, env=env | {"NIXL_ROLE": role}, connector=connector)


def counters(instance):
    """vLLM's metrics, summed over their labels. Prometheus's own parser would take longer."""
    totals = Counter()
    text = instance.http.get("/metrics").text
    for name, value in re.findall(r"^vllm:(\w+_(?:sum|count|total))\{.* (\S+)$", text, re.M):
        totals[name] += float(value)
    return totals


class Call:
    """One request, on a connection that is opened and with a prompt that is encoded beforehand.

    So a contender that sends two legs pays for no proxy's work.
    """

    def __init__(self, server, prompt):
        self._http = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
        self._http.connect()
        self._start = json.dumps({"prompt": prompt, "temperature": 0, "ignore_eos": True})[:-1]

    def send(self, **fields):
        body = f"{self._start}, {json.dumps(fields)[1:]}".encode()
        self._http.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = self._http.getresponse()
        assert reply.status == 200, reply.read()
        return reply

    def prefill(self, **params):
        """Returns what decode takes as `kv_transfer_params`."""
        with closing(self._http):
            reply = self.send(max_tokens=1, kv_transfer_params={"do_remote_decode": True} | params)
            return json.load(reply).get("kv_transfer_params")

    @contextmanager
    def streaming(self, max_tokens=4, **fields):
        """Gives the lines of an answer that has begun. Leaving early aborts the request."""
        with closing(self._http):
            lines = self.send(stream=True, max_tokens=max_tokens, **fields)
            first = lines.readline()
            assert b'"choices":[{' in first.replace(b" ", b""), first
            yield lines


class Contender:
    """`front` takes the request. With `prefill`, this script sends it the first leg beforehand."""

    def __init__(self, front, decode=None, prefill=None, metric="kvtransfer_pull_seconds"):
        self.front, self.decode, self.prefill, self._metric = front, decode, prefill, metric

    def first_token(self, prompt, **fields):
        """The seconds until it came."""
        first, second = self.prefill and Call(self.prefill, prompt), Call(self.front, prompt)
        began = time.perf_counter()
        if first:
            fields["kv_transfer_params"] = first.prefill()
        with second.streaming(**fields) as lines:
            seconds = time.perf_counter() - began
            lines.read()
        return seconds

    @contextmanager
    def pulling(self, prompts):
        """Check that decode pulls the whole of each prompt, and then give the mean seconds."""
        figures, pulls = {}, f"{self._metric}_count"
        before = counters(self.decode) if self.decode else None
        yield figures
        if not self.decode:
            return
        gained = wait_until(
            lambda: (now := counters(self.decode) - before)[pulls] >= len(prompts) and now
        )
        assert gained[pulls] == len(prompts)
        assert gained["external_prefix_cache_hits_total"] >= sum(len(each) - 1 for each in prompts)
        ever = before + gained  # A link on TCP is counted once, when it is made.
        assert not ever["kvtransfer_pull_failures_total"] + ever["kvtransfer_fallbacks_total"]
        figures["pull"] = gained[f"{self._metric}_sum"] / len(prompts)


class BareReader(ExitStack):
    """A router and a decode worker in one, without a model. Every pull lands in the same blocks."""

    def __init__(self, prefill, tokens, device, transport):
        super().__init__()
        self._router, self.pulls = self.enter_context(RouterSide(prefill.kv_port)), []
        layout = self._router.describe().layout
        self._blocks = range(layout.groups[0].blocks(tokens))
        pool = PagedCache.allocate(layout, len(self._blocks), device)
        self._connector = self.enter_context(Connector(pool, transport=transport))
        threading.Thread(target=self._follow, daemon=True).start()
        self.callback(self._router.offers.put, None)

    def _follow(self):
        for offer in iter(self._router.offers.get, None):
            self.pull(self._router.ticket_of(offer), list(offer.tokens))

    def pull(self, ticket, prompt):
        pull = self._connector.pull(ticket, prompt, self._blocks, stop=len(prompt) - 1)
        self.pulls.append(pull)

    def prefill(self, call, piece):
        """Send the first leg, whose early ticket is then pulled."""
        call.prefill(**{EARLY_FIELD: piece, CALL_FIELD: self._router.new_call()})
