"""The code that CUDA runs inside a graph, on any device and with nothing recorded."""

from contextlib import contextmanager
from unittest import mock

from rollhouse.engine.execution import Execution, executing


@contextmanager
def off_host():
    with executing(Execution(rehearse=True)), mock.patch("rollhouse.nn.layers.capturing", lambda: True):
        yield
