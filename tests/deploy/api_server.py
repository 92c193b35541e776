"""A real Kubernetes API server on loopback, and its clients."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack

import yaml

from tests.certificates import Authority
from tests.cluster import START_SECONDS, Process
from tests.deploy.manifests import CHART, output
from tests.waiting import wait_until

SERVICES = "198.51.100.0/24"
_URL = "https://127.0.0.1:6443"
_RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


class ApiServer(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self._env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(folder)}

    def __enter__(self):
        folder, token, authority = self.folder, secrets.token_hex(), Authority(self.folder)
        cert, key = authority.issue()
        (folder / "users").write_text(f"{token},admin,admin,system:masters\n")
        config = {
            "clusters": [
                {"name": "own", "cluster": {"server": _URL, "certificate-authority": authority.ca}}
            ],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "current-context": "own",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "Config"} | config))
        options = f"""
            --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --watch-cache=false
            --advertise-address=192.0.2.1 --endpoint-reconciler-type=none
            --tls-cert-file={cert} --tls-private-key-file={key} --token-auth-file={folder}/users
            --service-cluster-ip-range={SERVICES} --service-account-issuer={_URL}
            --service-account-key-file={cert} --service-account-signing-key-file={key}
        """
        with ExitStack() as stack:
            stack.enter_context(Process(["etcd", f"--data-dir={folder}/etcd"]))
            server = stack.enter_context(Process(["kube-apiserver", *options.split()]))

            def ready():
                server.check_running()
                return not self.attempt("kubectl", "get", "--raw=/readyz").returncode

            wait_until(ready, START_SECONDS, every=0.5)
            self.push(stack.pop_all())
        return self

    def attempt(self, *command, objects=()):
        text = yaml.safe_dump_all(objects)
        return subprocess.run(command, input=text, capture_output=True, text=True, env=self._env)

    def run(self, *command, objects=()):
        return output(*command, input=yaml.safe_dump_all(objects), env=self._env)

    def namespace(self):
        """Makes a namespace that admits only restricted pods."""
        metadata = {"name": f"n{secrets.token_hex(4)}", "labels": _RESTRICTED}
        space = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.run("kubectl", "create", "--filename=-", objects=[space])
        return Namespace(self, metadata["name"])


class Namespace:
    def __init__(self, server, name):
        self._server, self.name = server, name

    def kubectl(self, *arguments, objects=()):
        return self._server.run("kubectl", f"--namespace={self.name}", *arguments, objects=objects)

    def helm(self, *arguments, values=None):
        return self._server.run("helm", f"--namespace={self.name}", *arguments, objects=[values])

    def install(self, release, *options, **values):
        """Installs or upgrades the chart, and returns its notes."""
        command = "upgrade", "--install", release, CHART, *options, "--values=-"
        return self.helm(*command, values=values)

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "--output=json"))
        return found.get("items", found)

    def apply(self, objects):
        """Creates the objects with strict validation, and returns the server's complaints."""
        options = "--validate=strict", "--warnings-as-errors", f"--namespace={self.name}"
        done = self._server.attempt("kubectl", "apply", *options, "--filename=-", objects=objects)
        assert done.stderr or done.stdout.count(" created\n") == len(objects)
        return done.stderr
