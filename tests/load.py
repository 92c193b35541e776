"""Clients that keep routers busy, and compare every answer with transformers' in float32."""

import http.client
import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from json import loads
from uuid import uuid4

import torch

from tests.checkpoints import random_prompt, reference_logits, reference_tokens
from tests.router.requests import begin
from tests.waiting import wait_until

_NEAR_TIE = 1e-3
"""Between log-probabilities. Rounding stays well below it, and wrong KV does not."""


@dataclass(frozen=True)
class Turn:
    prompt: list
    tokens: list
    logprobs: list


def turn_of(model, prompt, count):
    """None if it has a near-tie, and so more than one right answer."""
    torch.set_num_threads(1)  # On so small a model, more only wait for each other.
    tokens = reference_tokens(model, prompt, count)
    logits = reference_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :]
    best, second = logits.log_softmax(-1).topk(2).values.T
    return Turn(prompt, tokens, best.tolist()) if (best - second).min() > _NEAR_TIE else None


def conversations(model, count):
    """Of two turns each."""
    found, draw = [], random.Random(0)
    while len(found) < count:
        turns, prompt = [], []
        for longest in (400, 200):
            prompt = [*prompt, *random_prompt(draw.randrange(40, longest), draw.random())]
            if not (turn := turn_of(model, prompt, draw.randrange(2, 20))):
                break
            turns.append(turn)
            prompt = prompt + turn.tokens
        else:
            found.append(turns)
    return found


class Load:
    """Half of the requests are new, and the others repeat or continue an earlier one.

    Most are streamed, and some clients hang up after the first token.
    """

    def __init__(self, routers, conversations, seed=0, patience=60):
        self.counts = Counter()
        """Whole answers, also by route and transport; and what else became of requests."""
        self.problems, self.slowest = [], 0.0
        self.open = Counter()
        """The requests in progress at each router."""
        self.lives = dict.fromkeys(routers, 0)
        """Add one as a router is stopped and one once it is back. Only then may its calls break."""
        self._conversations, self._draw = conversations, random.Random(seed)
        self._patience, self._lock = patience, threading.Lock()
        self._earlier = deque(maxlen=100)

    @contextmanager
    def running(self, clients):
        stop = threading.Event()

        def client():
            while not stop.is_set():
                self._request()

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(client) for _ in range(clients)]
            try:
                yield self
            finally:
                stop.set()
        for each in running:
            each.result()

    def check(self):
        assert not self.problems, f"{len(self.problems)} problems, the first: {self.problems[:5]}"

    def await_answers(self, count):
        goal = self.counts["answers"] + count
        wait_until(lambda: self.check() or self.counts["answers"] >= goal, 10 * self._patience)

    def _choose(self):
        draw = self._draw
        if self._earlier and draw.random() < 0.5:
            turns, salt = draw.choice(self._earlier)
            turn = draw.choice(turns)
        else:
            self._earlier.append((turns := draw.choice(self._conversations), salt := uuid4().hex))
            turn = turns[0]
        router = draw.choice([router for router, life in self.lives.items() if life % 2 == 0])
        [way] = draw.choices(["stream", "whole", "hang up"], [16, 3, 1])
        return router, self.lives[router], turn, salt, way

    def _request(self):
        with self._lock:
            router, life, turn, salt, way = self._choose()
            self.open[router] += 1
        began, chunks, broken = time.monotonic(), [], None
        try:
            chunks.extend(self._ask(router, turn, salt, way))
        except (OSError, http.client.HTTPException) as error:
            broken = error
        with self._lock:
            self.open[router] -= 1
            self.slowest = max(self.slowest, seconds := time.monotonic() - began)
            outcome = "hang" if seconds >= self._patience else self.judge(turn, chunks, way)
            if outcome == "error" and self.lives[router] != life:
                outcome = "broken by a stopped router"
            self.counts[outcome] += 1
            if outcome == "answers":
                moved = chunks[-1]["kv_transfer"]
                if moved["transport"] == "store" and moved["tokens"] > 256:
                    self.counts["several entries over store"] += 1
                self.counts.update([moved["route"], f"{moved['route']} over {moved['transport']}"])
            elif outcome in ("wrong", "hang", "error"):
                self.problems.append((time.strftime("%T"), outcome, broken or chunks[-1:]))

    def _ask(self, router, turn, salt, way):
        fields = {"prompt": turn.prompt, "max_tokens": len(turn.tokens), "cache_salt": salt}
        fields |= {"temperature": 0, "ignore_eos": True, "logprobs": 0, "stream": way != "whole"}
        with begin(router, **fields) as connection:
            connection.sock.settimeout(self._patience)
            for line in connection.getresponse():
                if (text := line.removeprefix(b"data: ")).startswith(b"{"):
                    yield loads(text)
                    if way == "hang up":
                        return

    def judge(self, turn, chunks, way):
        """Even the start of an answer that broke must be right."""
        choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        scores = [choice["logprobs"] for choice in choices if choice["logprobs"]]
        logprobs = [each for score in scores for each in score["token_logprobs"]]
        close = (abs(a - b) < _NEAR_TIE for a, b in zip(logprobs, turn.logprobs, strict=False))
        if tokens != turn.tokens[: len(tokens)] or len(logprobs) != len(tokens) or not all(close):
            return "wrong"
        if way == "hang up" and tokens:
            return "hung up"
        if not chunks or "kv_transfer" not in chunks[-1]:
            return "error"
        return "answers" if tokens == turn.tokens else "wrong"


class LoadOfTwoModels(Load):
    """An answer must be wholly one model's, down to its logprobs."""

    def __init__(self, router, old, new):
        prompts = [random_prompt(length) for length in range(60, 400, 30)]
        pairs = [{"old": turn_of(old, p, 16), "new": turn_of(new, p, 16)} for p in prompts]
        self._pairs = {id(pair["old"]): pair for pair in pairs if all(pair.values())}
        super().__init__([router], [[pair["old"]] for pair in self._pairs.values()])

    def judge(self, turn, chunks, way):
        for name, expected in self._pairs[id(turn)].items():
            if (outcome := super().judge(expected, chunks, way)) != "wrong":
                if outcome == "answers":
                    self.counts.update([name, f"{name}, {chunks[-1]['kv_transfer']['route']}"])
                break
        return outcome
