"""Which images `prune` finds, on a real engine. Only this test's own images are removed."""

import tarfile
import uuid
from contextlib import ExitStack

from anycard.disk import images
from anycard.hardware import containers
from support.containers import output, require_docker


def test_an_image_is_old_once_it_is_replaced_and_no_container_uses_it(tmp_path):
    require_docker()
    runtime, mark = containers.connect(), f"test-{uuid.uuid4().hex}"

    def build(tag, label=images.LABEL):
        (tmp_path / "file").write_text(uuid.uuid4().hex)
        with tarfile.open(tmp_path / "layer.tar", "w") as layer:
            layer.add(tmp_path / "file", "file")
        change = f"--change=LABEL {label}={mark}"
        return output("docker", "import", change, tmp_path / "layer.tar", tag).strip()

    def old():
        return [image for image in images.unused(runtime) if image.target == mark]

    def present():
        return set(runtime.client.api.images(quiet=True))

    with ExitStack() as cleanup:
        replaced, used, foreign = build(mark), build(mark), build(f"{mark}-other", "other")
        container = output("docker", "create", used, "true").strip()
        kept = {used, foreign, build(mark), build(f"{mark}-other", "other")}
        cleanup.callback(output, "docker", "rmi", "--force", *kept)
        with ExitStack() as running:
            running.callback(output, "docker", "rm", container)
            [found] = old()
            assert found.id == replaced
            images.remove(runtime, found)
            assert present() & {replaced, *kept} == kept
        assert [image.id for image in old()] == [used]
