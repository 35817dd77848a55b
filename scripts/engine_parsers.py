"""Run in an engine's own environment: parse the commands on standard input as it would."""

import argparse
import json
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import NamedTuple
from unittest.mock import MagicMock


class Reader(NamedTuple):
    """An engine's view of a command."""

    parse: Callable[[list[str]], object]
    knows_variable: Callable[[str], bool]


def vllm_reader() -> Reader:
    """For `vllm serve` and `vllm bench serve`."""
    from vllm import envs
    from vllm.benchmarks import serve as benchmark
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serving, benchmarking = FlexibleArgumentParser(), FlexibleArgumentParser()
    ServeSubcommand().subparser_init(serving.add_subparsers(dest="subparser"))
    benchmark.add_cli_args(benchmarking)

    def parse(words: list[str]) -> object:
        if words[1] == "bench":
            return benchmarking.parse_args(words[3:])
        arguments = serving.parse_args(words[1:])
        ServeSubcommand().validate(arguments)
        arguments.model = "."  # Or it would fetch the checkpoint.
        return AsyncEngineArgs.from_cli_args(arguments)

    return Reader(parse, lambda name: name in envs.environment_variables)


def sglang_reader() -> Reader:
    """For `python3 -m sglang.launch_server`. Its imports ask for torchvision, but never use it."""
    import transformers  # noqa: F401  It must first find torchvision missing.

    for part in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
        name = f"torchvision{part}"
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    from sglang.srt.environ import envs
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return Reader(lambda words: parser.parse_args(words[3:]), lambda name: hasattr(envs, name))


def main(engine: str) -> int:
    """The exit status."""
    reader = {"vllm": vllm_reader, "sglang": sglang_reader}[engine]()
    commands, refused = json.load(sys.stdin), 0
    for command in commands:
        own = [name for name in command["environment"] if name.startswith(engine.upper())]
        try:
            reader.parse(command["words"])
            if unknown := [name for name in own if not reader.knows_variable(name)]:
                raise ValueError(f"unknown variables: {unknown}")
        except (Exception, SystemExit) as error:
            refused += 1
            print(f"Refused: {command['case']}: {error!r}")
    print(f"{engine} refused {refused} of {len(commands)} commands.")
    return int(refused > 0 or not commands)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
