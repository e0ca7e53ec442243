"""`diptych label` as a real process, and a client that asks as the page does."""

import csv
import http.client
import json
import re
import time
from pathlib import Path

import numpy as np
from PIL import Image

from conftest import start_main

KINDS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def make_kinds(folder, count=40):
    """A flat folder, whose files are named after their colours."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for kind, colour in KINDS.items():
        for number in range(count):
            pixels = (colour + rng.normal(0, 15, (16, 16, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{kind}_{number}.png")
    return folder


def kind_of(name):
    return Path(name).name.partition("_")[0]


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_labels(path):
    return {Path(row["path"]).name: row["label"] for row in read_rows(path)} if path.exists() else {}


def wait_for(find, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Served:
    def __init__(self, data, out, *flags, weights="pixels", before=None, waits=True):
        self.out = out
        flags = ("--data_path", data, "--init_weight", weights, "--out", out, "--dataloader_workers", 0, *flags)
        self.launch = start_main("label", *flags, before=before)
        [self.process] = self.launch.processes
        self.url, port, self.token = self.wait_until_said(r"(http://127\.0\.0\.1:(\d+)/([\w-]+)/)").groups()
        self.port = int(port)
        if waits:
            self.wait_until_said("The page is ready")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.join()

    def wait_until_said(self, pattern):
        def said():
            is_alive, output = self.process.is_alive(), Path(self.launch.log.name).read_text()
            assert is_alive or re.search(pattern, output), output
            return re.search(pattern, output)

        return wait_for(said)

    def request(self, path, body=None, **headers):
        """The response, with its `content` read. A `path` that starts with a slash lacks the token."""
        headers = {"Content-Type": "application/json"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            path = path if path.startswith("/") else f"/{self.token}/{path}"
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            response.content = response.read()
            return response
        finally:
            connection.close()

    def state(self):
        return json.loads(self.request("state").content)

    def learned(self):
        return wait_for(lambda: not (state := self.state())["is_learning"] and state)

    def ask(self, route, status=200, **body):
        response = self.request(route, body)
        assert response.status == status, response.content
        return json.loads(response.content)

    def label(self, rows, label, seen="", status=200):
        return self.ask("label", status, images=[{"id": row, "label": seen} for row in rows], label=label)

    def label_next(self, count=8, truth=kind_of):
        """One screen, as someone who knows each image's class would label it."""
        batch = self.ask("next", count=count)
        by_class = {}
        for tile in batch["tiles"]:
            by_class.setdefault(truth(tile["name"]), []).append(tile["id"])
        for label, rows in by_class.items():
            for part in [[row] for row in rows] if batch["kind"] == "random" else [rows]:
                self.label(part, label)
        return batch
