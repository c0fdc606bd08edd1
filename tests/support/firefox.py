"""Driving Debian's Firefox, which Playwright cannot, over its own protocol, Marionette."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

from support.cli import wait_until
from support.programs import require

# With no names to look up, Firefox reaches none of its services.
_PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
}


@contextmanager
def firefox(profile):
    lines = (f'user_pref("{name}", {json.dumps(value)});' for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [require("firefox-esr"), "--headless", "--marionette", "--profile", profile]
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}) as process:
        try:
            announced = profile / "MarionetteActivePort"
            port = wait_until(lambda: announced.exists() and announced.read_text())
            with socket.create_connection(("127.0.0.1", port)) as to, to.makefile("rwb") as stream:
                yield Window(stream)
        finally:
            process.terminate()


class Window:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.send("NewSession", timeouts={"implicit": 30_000})

    def send(self, command, **parameters):
        body = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(body), body))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return result.get("value")

    def click(self, selector):
        [element] = self.send("FindElement", using="css selector", value=selector).values()
        self.send("ElementClick", id=element)

    def press(self, keys):
        actions = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self.send("PerformActions", actions=[{"type": "key", "id": "keys", "actions": actions}])

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((it) => it.innerText)"
        return self.send("ExecuteScript", script=script, args=[selector])

    def expect(self, selector, *parts):
        """Waits until there is an element for each part, which holds it."""

        def holds():
            texts = self.texts(selector)
            return len(texts) == len(parts) and all(map(str.__contains__, texts, parts))

        wait_until(holds, 30)

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))
