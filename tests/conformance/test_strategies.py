from loadstone_fsdp import HSDP

from loadstone.testing import StrategySuite


class TestTensorParallel(StrategySuite):
    plugin = strategy = "tp"


class TestFsdp(StrategySuite):
    plugin = strategy = "fsdp"
    data_parallel = True


class TestHsdp(TestFsdp):
    strategy = HSDP(shard_size=1)


class TestDdp(TestFsdp):
    strategy = "ddp"
