"""A real IPython kernel in a process of its own, driven as a notebook drives it."""

import tempfile
from contextlib import contextmanager
from typing import NamedTuple

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager


class Ran(NamedTuple):
    status: str
    out: str
    err: str


@contextmanager
def kernel(folder):
    """Yield a function that runs one cell."""
    with tempfile.TemporaryDirectory() as private:  # the path of a socket must be short
        manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so that it is this Python's
            connection_file=f"{private}/kernel.json",
            transport="ipc",
            ip=f"{private}/socket",
        )
        manager.start_kernel(cwd=str(folder), extra_arguments=[f"--ipython-dir={private}"])
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=120)
            yield lambda source, cell_id=None: _run(client, source, cell_id)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def _run(client, source, cell_id):
    content = {"code": source, "silent": False, "stop_on_error": False}
    request = client.session.msg("execute_request", content, metadata={"cellId": cell_id})
    client.shell_channel.send(request)
    shown = {"stdout": "", "stderr": ""}
    while True:
        message = client.get_iopub_msg(timeout=120)
        content = message["content"]
        if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
            continue
        if message["msg_type"] == "stream":
            shown[content["name"]] += content["text"]
        elif message["msg_type"] == "execute_result":
            shown["stdout"] += content["data"]["text/plain"]
        elif message["msg_type"] == "error":
            shown["stderr"] += f"{content['ename']}\n"
        elif content.get("execution_state") == "idle":
            break
    while (reply := client.get_shell_msg(timeout=120))["msg_type"] != "execute_reply":
        pass
    return Ran(reply["content"]["status"], *shown.values())
