"""The services of deploy/compose.yaml as processes on loopback.

Each runs its compose command and environment on copies of the files that compose mounts. Only addresses, paths and
intervals are changed.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import urllib3
import yaml

from tests.support.programs import ROOT, STARTUP, free_port, program, wait_until
from tests.support.sidecar import Metrics

DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()

# For each image: the program that it starts, the port that it serves on, and a path that answers once it is ready.
PROGRAMS = {
    "collector": ("otelcol-spendbrake", 4318, None),
    "sidecar": (None, 4318, "/healthz"),
    "console": (None, 4380, "/healthz"),
    "prometheus": ("prometheus", 9090, "/-/ready"),
    "alertmanager": ("prometheus-alertmanager", 9093, "/-/ready"),
    "notifications": (None, 9095, None),
    "jaeger": ("jaeger", 16686, "/api/services"),
    "valkey": (None, 6379, None),
    "demo": (None, None, None),
}
INTERVALS = {
    "scrape_interval": "1s",
    "evaluation_interval": "1s",
    "interval": "1s",
    "max_interval": "1s",
    "group_wait": "1s",
    "group_interval": "1s",
}
# Else Prometheus waits five seconds before its first scrape, and a minute before it sends an alert again.
PROMETHEUS_INTERVALS = ["--scrape.discovery-reload-interval=100ms", "--rules.alert.resend-delay=1s"]


class Stack:
    def __init__(self, folder):
        self.folder = folder
        self.ports = defaultdict(free_port)  # by service and the port in its container
        self.detours = {}  # the same, where other services are to find it somewhere else
        self.amendments = {}  # by file name, top-level keys that a user has replaced
        self.variables = {}  # what deploy/.env would set
        self.processes = {}
        for volume in ("passwords", "collector", "jaeger"):
            (folder / "volumes" / volume).mkdir(parents=True)
        self.set_up()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(*self.processes)

    def set_up(self):
        environment = {"PATH": os.environ["PATH"], "OWNER": f"{os.getuid()}:{os.getgid()}"}
        subprocess.run(["sh", DEPLOY / "setup.sh"], cwd=self.folder / "volumes", env=environment, check=True)

    def start(self, *names):
        for name in names:
            assert name not in self.processes or self.processes[name].poll() is not None, f"{name} is running"
            command, environment = self._prepare(name)
            with (self.folder / f"{name}.log").open("ab") as log:
                self.processes[name] = subprocess.Popen(
                    command, env=environment, cwd=self.folder, stdout=log, stderr=log
                )
        for name in names:
            wait_until(lambda name=name: self._is_ready(name), 60)
        return self

    def kill(self, *names):
        """SIGKILL."""
        for name in names:
            self.processes[name].kill()
            self.processes[name].wait()

    def url(self, name, port=None):
        return f"http://127.0.0.1:{self.ports[name, port or PROGRAMS[name][1]]}"

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def get(self, name, path, **fields):
        response = urllib3.request("GET", self.url(name) + path, fields=fields, retries=False, timeout=30)
        assert response.status == 200, response.data
        return response.json()

    def metrics(self, name="sidecar", port=None):
        return Metrics(urllib3.request("GET", self.url(name, port) + "/metrics", timeout=30).data.decode())

    def query(self, expr, **when):
        path = "/api/v1/query_range" if "step" in when else "/api/v1/query"
        return self.get("prometheus", path, query=expr, **when)["data"]["result"]

    def notifications(self):
        return [json.loads(line) for line in self.log("notifications").splitlines(keepends=True) if line[-1] == "\n"]

    def _prepare(self, name):
        service = SERVICES[name]
        paths = self._mount(name)
        command, variables = service.get("command"), service.get("environment", {})
        if "build" in service:
            command = command or json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
            variables = dict(re.findall(r"(SPENDBRAKE_\w+)=(\S+)", DOCKERFILE)) | variables
            command = [str(Path(sys.executable).with_name(command[0])), *command[1:]]
        elif PROGRAMS[name][0]:
            command = [program(PROGRAMS[name][0]), *command]
        else:
            command = [program(command[0]), *command[1:]]

        port = str(self.ports[name, PROGRAMS[name][1]])
        command = [command[0], *(self._localize(name, paths, self._expand(word)) for word in command[1:])]
        environment = {key: self._localize(name, paths, self._expand(text)) for key, text in variables.items()}
        if name == "prometheus":
            command += PROMETHEUS_INTERVALS
        if name in ("prometheus", "alertmanager"):
            command.append(f"--web.listen-address=127.0.0.1:{port}")
        elif name == "notifications":
            command[-1] = port
        elif name == "console":
            environment["SPENDBRAKE_UI_PORT"] = port
        elif name == "sidecar":
            environment["SPENDBRAKE_SIDECAR_PORT"] = port
        return command, {**environment, "PYTHONPATH": STARTUP, "XDG_STATE_HOME": str(self.folder / "state")}

    def _mount(self, name):
        """Makes the service's volumes and files. Returns where each path of its container is."""
        paths, files = {}, []
        for mount in SERVICES[name]["volumes"]:
            source, target, *_ = mount.split(":")
            if not source.startswith("."):
                paths[target] = self.folder / "volumes" / source
                paths[target].mkdir(exist_ok=True)
            elif source.endswith(".py"):
                paths[target] = DEPLOY / source
            else:
                copy = paths[target] = self.folder / name / Path(target).name
                copy.parent.mkdir(exist_ok=True)
                if (DEPLOY / source).is_dir():
                    ignore = shutil.ignore_patterns("secrets")
                    files += shutil.copytree(DEPLOY / source, copy, ignore=ignore, dirs_exist_ok=True).iterdir()
                else:
                    files.append(shutil.copy(DEPLOY / source, copy))
        for file in files:
            text = self._localize(name, paths, file.read_text())
            if amendment := self.amendments.get(file.name):
                text = yaml.safe_dump(yaml.safe_load(text) | amendment)
            file.write_text(text)
        return paths

    def _localize(self, name, paths, text):
        def own(match):
            return f"{match[1]}{self.ports[name, int(match[2])]}"

        def another(match):
            key = match[1], int(match[2])
            return f"127.0.0.1:{self.detours.get(key) or self.ports[key]}"

        text = re.sub(rf"(?:(?<![\w/])|(?<=sqlite:///))({'|'.join(paths)})\b", lambda match: str(paths[match[1]]), text)
        text = re.sub(r"(0\.0\.0\.0:|\bport:? )(\d+)", own, text).replace("0.0.0.0", "127.0.0.1")
        text = re.sub(rf"\b({'|'.join(SERVICES)}):(\d+)", another, text)
        return re.sub(rf"\b({'|'.join(INTERVALS)}): \w+", lambda match: f"{match[1]}: {INTERVALS[match[1]]}", text)

    def _is_ready(self, name):
        assert self.processes[name].poll() is None, self.log(name)
        _, port, path = PROGRAMS[name]
        try:
            if path:
                return urllib3.request("GET", self.url(name) + path, retries=False).status == 200
            if port:
                socket.create_connection(("127.0.0.1", self.ports[name, port])).close()
        except (OSError, urllib3.exceptions.HTTPError):
            return False
        return True

    def _expand(self, text):
        """What compose makes of ${NAME:-default}."""
        return re.sub(r"\$\{(\w+):-(.*?)\}", lambda match: self.variables.get(match[1], match[2]), text)
