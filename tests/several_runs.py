"""For torchrun: several training commands, one after another, in the same processes."""

import json
import sys
import threading
import weakref

import torch.distributed as dist

from kindling.app.cli.commands import find_command
from kindling.app.cli.flags import parse
from kindling.device.choice import HOST
from kindling.device.distributed.world import process_group
from kindling.trainer.train import train

if __name__ == "__main__":
    with process_group(HOST) as world:
        group = weakref.ref(dist.group.WORLD)
        for name, *flags in json.loads(sys.argv[1]):
            _, stage = find_command(name)
            train(stage, parse(stage.settings, flags, name), world)
        assert all(thread.daemon for thread in threading.enumerate()[1:]), "a data thread outlives the process group"
    assert group() is None, "the group still has its threads, and they may abort Python's exit"
