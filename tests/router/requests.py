"""Requests that a test leaves in progress."""

import http.client
import json
from contextlib import closing


def begin(router, path="/v1/completions", key="", **fields):
    """Closing it disconnects."""
    connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=120)
    body = json.dumps({"prompt": "one two three", "return_token_ids": True} | fields)
    headers = {"Content-Type": "application/json"} | ({"X-Api-Key": key} if key else {})
    connection.request("POST", path, body, headers)
    return closing(connection)


def read(connection):
    return json.load(connection.getresponse())


def chunks(connection):
    """Of a stream, as they come."""
    lines = (line.removeprefix(b"data: ") for line in connection.getresponse())
    return (json.loads(line) for line in lines if line.startswith(b"{"))


def tokens_of(chunks, index=0):
    choices = (choice for chunk in chunks for choice in chunk["choices"])
    return [token for each in choices if each["index"] == index for token in each["token_ids"]]
