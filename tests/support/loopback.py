"""An HTTP server on loopback whose transfers a test can stall."""

import threading
from http.server import ThreadingHTTPServer


class LoopbackServer:
    """Use as a context manager. Its handler finds it as `self.server.owner`."""

    def __init__(self, handler):
        self.flowing, self.stalled = threading.Event(), threading.Event()
        """Clear the first to stall each transfer halfway. The second is set when one does."""
        self.flowing.set()
        self._http = _Server(("127.0.0.1", 0), handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        self.flowing.set()
        self._http.shutdown()
        self._http.server_close()

    def send(self, stream, content, *, may_stall):
        half = len(content) // 2
        stream.write(content[:half])
        if may_stall and not self.flowing.is_set():
            self.stalled.set()
            self.flowing.wait()
        stream.write(content[half:])


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """Clients hang up on purpose."""
