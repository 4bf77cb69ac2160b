"""An HTTP proxy on loopback that records requests and injects faults. It runs in a process of its own."""

import asyncio
import contextlib
import json
import random
import subprocess
import sys
from http.client import HTTPConnection
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    target: str
    range: str
    sent: int  # bytes of the request's body
    received: int  # bytes of the reply's body
    fault: str
    in_flight: int  # requests under way when this one came, itself included


class Proxy:
    def __init__(self, upstream, connections=1024):
        """At most `connections` requests are with the upstream server at once."""
        command = [sys.executable, "-I", __file__, upstream.rpartition(":")[2], str(connections)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self._port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{self._port}"

    def set(self, **rules):
        """Replace the rules and forget the requests so far.

        `latency` is in seconds. `busy` (a 503), `throttle` (a 429), `refuse` (a 403), `cut` (half of the reply, then a
        closed connection), `drop` (no reply), `stall` (silence) and `flip` (a wrong byte) are shares of the requests
        whose first line holds `only`; at most `limit` are hit. `ignore_range` drops the Range header.
        """
        self._ask(rules)

    def requests(self):
        """The requests since the last call."""
        return [Request(*row) for row in self._ask(None)]

    def _ask(self, rules):
        with contextlib.closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("CONTROL", "/", json.dumps(rules))
            return json.load(connection.getresponse())

    def close(self):
        self._process.kill()
        self._process.communicate()


FAULTS = ("busy", "throttle", "refuse", "cut", "drop", "stall", "flip")
ERRORS = {"busy": (503, "ServiceUnavailable"), "throttle": (429, "SlowDown"), "refuse": (403, "AccessDenied")}


async def read_head(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
    return first, {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


async def read_body(reader, headers, until_closed=False):
    if headers.pop("transfer-encoding", None):
        body = b""
        while size := int((await reader.readline()).split(b";")[0], 16):
            body += (await reader.readexactly(size + 2))[:-2]
        while (await reader.readline()).strip():
            pass
        return body
    if "content-length" in headers:
        return await reader.readexactly(int(headers["content-length"]))
    return await reader.read() if until_closed else b""


def head(first, headers):
    return "\r\n".join([first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode("latin-1")


class Relay:
    def __init__(self, port, connections):
        self.port, self.rules, self.log, self.in_flight, self.idle = port, {}, [], 0, []
        self.random, self.turn = random.Random(0), asyncio.Semaphore(connections)

    def choose_fault(self, first):
        if self.rules.get("only", "") not in first:  # other requests take no draw, so their timing changes nothing
            return ""
        draw = self.random.random()
        for fault in FAULTS if self.rules.get("limit", 1) > 0 else ():
            draw -= self.rules.get(fault, 0)
            if draw < 0:
                self.rules["limit"] = self.rules.get("limit", float("inf")) - 1
                return fault
        return ""

    async def forward(self, first, headers, body):
        while True:
            reused = bool(self.idle)
            reader, writer = self.idle.pop() if reused else await asyncio.open_connection("127.0.0.1", self.port)
            try:
                writer.write(head(first, headers) + body)
                status, reply = await read_head(reader)
                break
            except (OSError, asyncio.IncompleteReadError):
                writer.close()
                if not reused:
                    raise
        empty = first.startswith("HEAD") or status.split()[1] in ("204", "304")
        content = b"" if empty else await read_body(reader, reply, until_closed=True)
        if reply.pop("connection", "").lower() == "close" or status.startswith("HTTP/1.0"):
            writer.close()
        else:
            self.idle.append((reader, writer))
        return "HTTP/1.1" + status[8:], reply if empty else {**reply, "content-length": len(content)}, content

    async def exchange(self, reader, writer):
        first, headers = await read_head(reader)
        if headers.pop("expect", None):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await read_body(reader, headers)
        if first.startswith("CONTROL"):
            if (rules := json.loads(body)) is not None:
                self.rules, self.random = rules, random.Random(0)
            content, self.log = json.dumps(self.log).encode(), []
            writer.write(head("HTTP/1.1 200 OK", {"content-length": len(content)}) + content)
            return True
        fault = self.choose_fault(first)
        self.in_flight += 1
        row = [*first.split()[:2], headers.get("range", ""), len(body), 0, fault, self.in_flight]
        self.log.append(row)
        try:
            await asyncio.sleep(self.rules.get("latency", 0))
            if fault == "stall":
                await reader.read()
                return False
            if self.rules.get("ignore_range"):
                headers.pop("range", None)
            if fault in ERRORS:
                # Like S3, the error repeats the request's credentials.
                echo = f"{first.split()[1]} {headers.get('authorization', '')}".replace("&", "&amp;")
                content = f"<Error><Code>{ERRORS[fault][1]}</Code><Message>{echo}</Message></Error>".encode()
                status, reply = f"HTTP/1.1 {ERRORS[fault][0]} Injected", {"content-length": len(content)}
                content = b"" if first.startswith("HEAD") else content
            else:
                length = {"content-length": len(body)} if body else {}
                async with self.turn:
                    status, reply, content = await self.forward(first, {**headers, **length}, body)
        finally:
            self.in_flight -= 1
        row[4] = len(content)
        if fault == "flip" and content:
            content = bytes([content[0] ^ 1]) + content[1:]
        if fault == "cut" and content:
            writer.write(head(status, reply) + content[: len(content) // 2])
        elif fault not in ("cut", "drop"):
            writer.write(head(status, reply) + content)
        await writer.drain()
        return fault not in ("cut", "drop")

    async def serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            while await self.exchange(reader, writer):
                pass


async def main(port, connections):
    server = await asyncio.start_server(Relay(port, connections).serve, "127.0.0.1", 0, limit=1 << 20, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
