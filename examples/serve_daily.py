"""Answer queries over HTTP from the model that `daily.py` publishes, and take up each new day as it comes.

`/?user=NAME` gives the user's ten best items, by their keys. `/?user=NAME&item=A&item=B` ranks those items instead, by
their names. The server listens only on this machine.
"""

import argparse
import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import torch
from daily import Matching, key_of

from lightning_sharedemb import load_published

TOP = 10


def best_items(model: Matching, user: str, items: list[str]) -> list[tuple[str, float]]:
    """Keys are given as text, since many readers of JSON would round them."""
    vector = model.users(torch.tensor(key_of(user)))
    if items:
        scores = model.items(torch.tensor([key_of(item) for item in items])) @ vector
        return sorted(zip(items, scores.tolist()), key=lambda pair: -pair[1])
    if not len(model.items):
        return []
    scores, keys = model.items.nearest(vector, min(TOP, len(model.items)), metric="dot")
    return list(zip(map(str, keys.tolist()), scores.tolist()))


class Server(HTTPServer):
    """It has one thread, so the model changes only between queries."""

    def __init__(self, port: int, folder: Path, width: int) -> None:
        super().__init__(("127.0.0.1", port), Query)
        self.folder, self.model = folder, Matching(width, evict_after=1, days=[])
        self.is_ready, self.problem = False, ""

    def service_actions(self) -> None:
        """It runs after each query, and twice a second. While nothing is new, it reads only the manifest."""
        try:
            load_published(self.model, self.folder)
            self.is_ready, self.problem = True, ""
        except (OSError, ValueError) as error:  # The model is as it was, and goes on answering.
            if str(error) != self.problem:
                print(error, file=sys.stderr, flush=True)
            self.problem = str(error)


class Query(BaseHTTPRequestHandler):
    server: Server
    timeout = 5

    def do_GET(self) -> None:
        try:
            query = parse_qs(urlsplit(self.path.encode("latin-1").decode()).query, errors="strict")
            (user,) = query["user"]
        except (KeyError, ValueError):
            return self.send_error(HTTPStatus.BAD_REQUEST, explain="Name one user in UTF-8, as in /?user=NAME")
        if not self.server.is_ready:
            return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain="No model has been loaded yet")
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(best_items(self.server.model, user, query.get("item", []))).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --folder of daily.py, which may still be empty")
    parser.add_argument("--width", type=int, default=32, help="that of daily.py")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    args = parser.parse_args()
    if args.width < 1:
        parser.error("--width must be above 0.")
    try:
        server = Server(args.port, args.folder / "published", args.width)
    except (OSError, OverflowError) as error:
        parser.error(f"The port {args.port} cannot be used ({error}). Choose another with --port.")
    with server:
        server.service_actions()
        print(f"Listening on http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
