"""A Label Studio server on loopback, and a person's work in it through its API."""

import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import requests
from person import NEW_BOX, NEW_CLASS, action_on

EXPORTS = ("JSON", "JSON_MIN", "COCO", "COCO_WITH_IMAGES", "YOLO", "YOLO_WITH_IMAGES", "VOC")
_OFFLINE = {"COLLECT_ANALYTICS": "0", "LATEST_VERSION_CHECK": "0", "SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": ""}


class Server:
    """The API of a running Label Studio. Call it with an HTTP method, a path and the options of `requests`."""

    def __init__(self, port: int, token: str) -> None:
        self._address, self._session = f"http://127.0.0.1:{port}", requests.Session()
        self._session.trust_env = False
        self._session.headers["Authorization"] = f"Token {token}"

    def __call__(self, method: str, path: str, **options: Any) -> requests.Response:
        response = self._session.request(method, self._address + path, timeout=300, **options)
        if not response.ok:
            raise RuntimeError(f"{method} {path}: {response.status_code} {response.text[:500]}")
        return response


@contextmanager
def serving(program: Path, home: Path, root: Path) -> Iterator[Server]:
    """Run Label Studio on loopback, with its database in `home` and serving the local files under `root`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    home.mkdir(exist_ok=True)
    token = secrets.token_hex(20)
    settings = _OFFLINE | {"LOCAL_FILES_SERVING_ENABLED": "true", "LOCAL_FILES_DOCUMENT_ROOT": str(root)}
    environment = {f"LABEL_STUDIO_{key}": value for key, value in settings.items()} | {"HOME": str(home)}
    environment |= {"PATH": os.environ["PATH"], "LABEL_STUDIO_HOST": f"http://127.0.0.1:{port}"}
    options = f"start --no-browser --internal-host 127.0.0.1 --port {port} --enable-legacy-api-token"
    options += f" --username u{port}@example.com --password {token} --user-token {token}"
    with (home / "log.txt").open("w") as log:
        process = subprocess.Popen([program, *options.split()], env=environment, cwd=home, stdout=log, stderr=log)
    try:
        server = Server(port, token)
        while process.poll() is None:
            with suppress(requests.ConnectionError):
                server("GET", "/health")
                break
            time.sleep(2)
        yield server
    finally:
        process.terminate()
        process.wait()


def label(server: Server, batch: Path, *, upload: bool) -> dict[str, bytes]:
    """Import the output folder `batch`, work through it, and return each export. Uploading renames the images."""
    config = (batch / "label_config.xml").read_text()
    config = config.replace("</RectangleLabels>", f'<Label value="{NEW_CLASS}"/></RectangleLabels>')
    number = server("POST", "/api/projects", json={"title": batch.name, "label_config": config}).json()["id"]
    project = f"/api/projects/{number}"
    written = json.loads((batch / "tasks.json").read_text())
    files = [batch.parent / unquote(task["data"]["image"].partition("?d=")[2]) for task in written]
    if upload:
        for file in files:
            server("POST", f"{project}/import", files={"file": (file.name, file.read_bytes())})
    else:
        server("POST", "/api/storages/localfiles", json={"project": number, "path": str(batch), "title": "images"})
        server("POST", f"{project}/import", files={"file": ("tasks.json", (batch / "tasks.json").read_bytes())})
    tasks = sorted(server("GET", f"{project}/tasks").json(), key=lambda task: task["id"])
    for task, written_task, file in zip(tasks, written, files, strict=True):
        if not upload:
            assert server("GET", task["data"]["image"]).content == file.read_bytes(), f"{file} is not served"
        regions = (written_task if upload else task)["predictions"][0]["result"]
        action = action_on(file.name)
        if action == "corrected":
            sides = [regions[0]["original_width"], regions[0]["original_height"]] * 2
            keys = ("x", "y", "width", "height")
            box = {key: 100 * value / side for key, value, side in zip(keys, NEW_BOX, sides, strict=True)}
            regions[0] = regions[0] | {"value": box | {"rectanglelabels": [NEW_CLASS]}}
        if action != "untouched":
            kind = "drafts" if action == "draft" else "annotations"
            content = {"result": [] if action == "empty" else regions, "was_cancelled": action == "skipped"}
            server("POST", f"/api/tasks/{task['id']}/{kind}", json=content)
    exports = {kind: server("GET", f"{project}/export", params={"exportType": kind}).content for kind in EXPORTS}
    everything = {"download_all_tasks": "true"}
    for kind in ("JSON", "COCO_WITH_IMAGES", "YOLO_WITH_IMAGES"):
        exports[f"{kind}_all"] = server("GET", f"{project}/export", params={"exportType": kind} | everything).content
    return exports
