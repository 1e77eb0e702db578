"""A server whose engine a test can hold up."""

import threading
from contextlib import contextmanager

import uvicorn

from finback import LLM
from finback.api.presets import Preset
from finback.generation.defaults import Defaults
from finback.options import ServeOptions
from finback.server.app import create_app
from finback.server.service import Service
from support.server import Client, until


class Rig(Client):
    """A server in this process, whose engine takes a step only when it is let."""

    def __init__(self, port, service):
        super().__init__(port)
        self.service, self.steps, self.allowed, self.fault = service, 0, float("inf"), None

    def load(self):
        self.service.load()
        self.engine = self.service.manager.instances[0].engine()
        self.scheduler, submit = self.engine.scheduler, self.engine.runner.submit

        def gated(batch):
            until(lambda: self.steps < self.allowed or self.fault)
            if self.fault:
                raise self.fault
            self.steps += 1
            return submit(batch)

        self.engine.runner.submit = gated


def service_of(llm, **options):
    preset = Preset(llm.name, llm.name)
    return Service.of_one(llm, preset, llm.options, ServeOptions(**options), Defaults())


@contextmanager
def in_process(folder, max_queue=8, **options):
    with LLM(folder, lazy=True, threads=1, **options) as llm:
        service = service_of(llm, max_queue=max_queue)
        app = create_app(service, hosts=[], origins=[], keys=[])
        server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, lifespan="off"))
        thread = threading.Thread(target=server.run)
        thread.start()
        until(lambda: server.started)
        rig = Rig(server.servers[0].sockets[0].getsockname()[1], service)
        try:
            yield rig
        finally:
            rig.allowed = float("inf")
            server.should_exit = server.force_exit = True
            thread.join()
