"""What Dataflow's template launcher runs, with the template's parameters and its own options."""

import os
import sys

from parameters import to_command_line

from linucb.errors import UsageError
from pipeline import cli
from pipeline.display.terminal import say
from pipeline.options import parse
from pipeline.runners.launch import beam_parser


def main(argv: list[str]) -> int:
    try:
        words = to_command_line(argv)
        # The service has checked the parameters' names, so an unknown flag is the launcher's and no typo.
        _, unknown = beam_parser(words[0]).parse_known_args(parse(words).beam_args)
    except UsageError as error:
        say(f"error: {error}")
        return 2
    for word in unknown:
        say(f"warning: {word.partition('=')[0]} is left out, as this version of Beam does not know it")
        del words[-1 - words[::-1].index(word)]
    # The workers get this very image, which has everything installed, so nothing is staged for them.
    image = f"--sdk_container_image={os.environ['LINUCB_IMAGE']}"
    return cli.main([*words, image, "--sdk_location=container", "--no_save_main_session"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
