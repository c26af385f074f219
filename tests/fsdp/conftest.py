from tests.ranks.workers import CONTEXT

CONTEXT.set_forkserver_preload(["tests.ranks.preload", "tests.fsdp.preload"])
