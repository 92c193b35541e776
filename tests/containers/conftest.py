import shutil

import pytest

from tests.containers.docker import Project, build_target, copy_of_the_repository, docker_daemon
from tests.load import conversations


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A copy of the repository, from which the `cpu` image has been built."""
    folder = copy_of_the_repository(tmp_path_factory.mktemp("clone"))
    with docker_daemon():
        build_target(folder, "cpu")
        yield folder


@pytest.fixture(scope="session")
def project(clone, model, tmp_path_factory):
    """The Compose project, with a small random model in its volume as /cache/model."""
    readable = tmp_path_factory.mktemp("model") / "model"
    shutil.copytree(model, readable, copy_function=shutil.copyfile)
    readable.chmod(0o755)
    project = Project(clone)
    project.compose("build")
    project.add_to_cache(readable, "/cache/model")
    return project


@pytest.fixture(scope="session")
def talks(model):
    return conversations(model, 12)
