"""A machine and the world around it, in two network namespaces of our own with no route out.

Run as a program, this is the world's servers. Each writes what reached it to a log.
"""

import asyncio
import os
import socket
import ssl
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

OWN = "198.51.100.1"
"""The machine's address, which is in a public range."""
SHARED, OTHER, PUBLIC_6 = "198.51.100.10", "198.51.100.20", "2001:db8::10"
PRIVATE, LINK_LOCAL, PRIVATE_6 = "10.9.0.5", "169.254.7.7", "fd09::5"
RESOLVER, MIRROR, PROXY = "10.9.0.53", "10.9.0.80", "10.9.0.8"
NAMES = {
    **dict.fromkeys(("a.test", "x.b.test", "b.test", "shared.test"), SHARED),
    "c.test": OTHER,
    "intranet.test": PRIVATE,
    "mirror.test": MIRROR,
    "six.test": PUBLIC_6,
    "private-six.test": PRIVATE_6,
}
_ADDRESSES = (*dict.fromkeys(NAMES.values()), LINK_LOCAL, RESOLVER, PROXY)


@dataclass(frozen=True)
class Internet:
    before: list[str]
    """Put before a command, it runs that on the machine."""
    log: Path
    outside: list[str]
    """The same, for the world."""

    def seen(self):
        """What has reached any server since the last call."""
        lines = self.log.read_text().splitlines()
        self.log.write_text("")
        return lines


@contextmanager
def internet(folder):
    from support.programs import missing, require

    if os.geteuid():
        missing("a network namespace with its own resolver needs root")
    (folder / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
    (folder / "log").touch()
    key = ("-newkey", "rsa:2048", "-nodes", "-keyout", folder / "key", "-out", folder / "cert")
    subprocess.run(
        [require("openssl"), "req", "-x509", "-subj", "/CN=x", *key], capture_output=True
    )

    def started(*argv):
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert process.stdout.readline(), f"{argv} did not start"
        return process

    def inside(process):
        return [require("nsenter"), f"--target={process.pid}", "--net"]

    def configure(process, *commands):
        lines = "\n".join(["link set lo up", "link set wire up", *commands]).encode()
        subprocess.run([*inside(process), require("ip"), "-batch", "-"], input=lines, check=True)

    with ExitStack() as stack:
        holder = (require("unshare"), "--net", "sh", "-c", "echo; exec cat")
        machine, world = started(*holder), started(*holder)
        pair = ("wire", "type", "veth", "peer", "wire", "netns", str(world.pid))
        subprocess.run([*inside(machine), "ip", "link", "add", *pair], check=True)
        configure(
            machine,
            *(f"address add {OWN}/32 dev wire", "address add 2001:db8::1/128 dev wire nodad"),
            *("route add default dev wire", "route add ::/0 dev wire"),
        )
        configure(
            world,
            *(f"address add {one} dev wire" + " nodad" * (":" in one) for one in _ADDRESSES),
            *(f"route add {OWN} dev wire", "route add 2001:db8::1 dev wire"),
        )
        allow_ping = "echo 0 0 > /proc/sys/net/ipv4/ping_group_range"  # Of that namespace alone.
        subprocess.run([*inside(machine), "sh", "-c", allow_ping], check=True)
        for place in (machine, world):
            started(*inside(place), sys.executable, __file__, folder, "world" * (place is world))
        script = f'mount --bind {folder}/resolv.conf /etc/resolv.conf && exec "$@"'
        yield Internet(
            [*inside(machine), "unshare", "--mount", "sh", "-c", script, "sh"],
            folder / "log",
            inside(world),
        )


def _note(line):
    with open(f"{sys.argv[1]}/log", "a") as log:
        log.write(f"{line}\n")


async def _serve_http(reader, writer):
    address = writer.get_extra_info("sockname")[0]
    _note(f"tcp {address}")
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            path = head.split()[1].decode()
            if path.startswith("/to/"):
                moved = f"HTTP/1.1 302 Found\r\nLocation: http://{path[4:]}\r\n"
                writer.write(f"{moved}Content-Length: 0\r\n\r\n".encode())
                continue
            megabytes = int(path[1:]) if path[1:].isdigit() else 0
            body = b"" if megabytes else f"hello from {address}".encode()
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (len(body) + (megabytes << 20))
            )
            writer.write(body)
            for _ in range(megabytes):
                writer.write(bytes(2**20))
                await writer.drain()
            if b"connection: close" in head.lower():
                break
    except (OSError, EOFError):
        pass
    writer.close()


async def _reset(reader, writer):
    await reader.read(1)
    writer.write(b"last words")
    await writer.drain()
    writer.get_extra_info("socket").setsockopt(
        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
    )
    writer.transport.abort()


async def _never_close(reader, writer):
    writer.write(b"hello")
    await asyncio.sleep(600)


async def _serve_proxy(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    method, target, _ = head.decode().split(maxsplit=2)
    _note(f"proxy {method} {target}" + " with a login" * (b"Proxy-Authorization: Basic" in head))
    host, _, port = target.removeprefix("http://").partition("/")[0].partition(":")
    theirs, onward = await asyncio.open_connection(NAMES.get(host, host), int(port or 80))
    if method == "CONNECT":
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    else:
        onward.write(head)

    async def pour(source, sink):
        while data := await source.read(2**16):
            sink.write(data)
        sink.close()

    await asyncio.gather(pour(reader, onward), pour(theirs, writer), return_exceptions=True)


def _answer(query):
    labels, at = [], 12
    while size := query[at]:
        labels.append(query[at + 1 : at + 1 + size].decode())
        at += size + 1
    name, kind = ".".join(labels), query[at + 2]
    _note(f"dns {name}")
    address, data = NAMES.get(name, ""), b""
    if address and kind == (28 if ":" in address else 1):
        data = socket.inet_pton(socket.AF_INET6 if kind == 28 else socket.AF_INET, address)
    record = struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(data)) + data if data else b""
    flags = struct.pack("!HHHxxxx", 0x8180 if address else 0x8183, 1, bool(data))
    return query[:2] + flags + query[12 : at + 5] + record


def _echo(data):
    _note(f"udp {data.decode()}")
    return data


async def _main():
    loop = asyncio.get_running_loop()
    await asyncio.start_server(_serve_http, None, 80)
    if sys.argv[2]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{sys.argv[1]}/cert", f"{sys.argv[1]}/key")
        await asyncio.start_server(_serve_http, None, 443, ssl=context)
        await asyncio.start_server(_serve_proxy, PROXY, 3128)
        await asyncio.start_server(_reset, SHARED, 8)
        await asyncio.start_server(_never_close, SHARED, 9)
        for address, port, reply in (
            (RESOLVER, 53, _answer),
            (SHARED, 7, _echo),
            (PRIVATE, 7, _echo),
        ):
            server = socket.socket(type=socket.SOCK_DGRAM)
            server.bind((address, port))

            def respond(server=server, reply=reply):
                data, peer = server.recvfrom(2**16)
                server.sendto(reply(data), peer)

            loop.add_reader(server, respond)
    print(flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_main())
