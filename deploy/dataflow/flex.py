"""Build the Dataflow Flex Templates, and launch them. Run it with the Python that has linucb-beam.

flex.py build --image IMAGE:TAG --templates gs://BUCKET/FOLDER [--project PROJECT]
flex.py run NAME --templates gs://BUCKET/FOLDER --region REGION [GCLOUD FLAGS] -- LINUCB COMMAND LINE
flex.py metadata train|score|stream
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parameters import TEMPLATES, metadata, to_parameters

from linucb.errors import LinUCBError, UsageError
from pipeline.display.terminal import say
from pipeline.options import Parser

ROOT = Path(__file__).resolve().parents[2]
DOCKERFILE = "deploy/dataflow/Dockerfile"
# Only these are uploaded: a checkout may also hold logs, models and keys.
_FILES = ("pyproject.toml", "constraints.txt", "README.md")
_FOLDERS = ("linucb", "pipeline", "transforms", "deploy/dataflow")


def _gcloud(*words: str) -> None:
    try:
        code = subprocess.run(["gcloud", *words], check=False).returncode
    except FileNotFoundError:
        raise LinUCBError("gcloud is needed, and is not on PATH") from None
    if code:
        raise LinUCBError(f"`gcloud {' '.join(words[:2])}` failed with exit code {code}")


def _json_file(path: Path, value: Any) -> Path:
    # gcloud reads these as YAML, which does not join JSON's escaped surrogate pairs.
    text = json.dumps(value, ensure_ascii=False, indent=2)
    escaped = re.sub("[\x7f-\x9f\u2028\u2029\ufeff]", lambda found: f"\\u{ord(found[0]):04x}", text)
    path.write_text(escaped, encoding="utf-8")
    return path


def _base_images() -> dict[str, str]:
    text = "".join((ROOT / "deploy" / name).read_text() for name in ("versions.env", "images.env"))
    pinned = dict(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE))
    python = pinned["PYTHON_VERSION"]
    return {
        "PYTHON_IMAGE": f"python:{python}-slim-bookworm",
        "BEAM_IMAGE": f"apache/beam_python{python.rpartition('.')[0]}_sdk:{pinned['BEAM_VERSION']}",
        "LAUNCHER_IMAGE": pinned["LAUNCHER_IMAGE"],
    }


def _template(args: argparse.Namespace, command: str) -> str:
    return f"{args.templates.rstrip('/')}/{command}.json"


def build(args: argparse.Namespace, work: Path) -> None:
    project = [f"--project={args.project}"] if args.project else []
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, work / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _FILES:
        shutil.copy(ROOT / name, work / "source")
    values = _base_images() | {"LINUCB_IMAGE": args.image}
    docker = ["build", f"--file={DOCKERFILE}", f"--tag={args.image}"]
    docker += [f"--build-arg={name}={value}" for name, value in values.items()]
    steps = [{"name": "gcr.io/cloud-builders/docker", "args": [*docker, "."]}]
    config = _json_file(work / "build.json", {"steps": steps, "images": [args.image]})
    _gcloud("builds", "submit", str(work / "source"), f"--config={config}", *project)
    for command in TEMPLATES:
        described = _json_file(work / f"{command}.json", metadata(command))
        flags = [f"--image={args.image}", "--sdk-language=PYTHON", f"--metadata-file={described}", *project]
        _gcloud("dataflow", "flex-template", "build", _template(args, command), *flags)


def run(args: argparse.Namespace, work: Path, for_gcloud: list[str], command_line: list[str]) -> None:
    parameters = to_parameters(command_line)
    # On its command line, gcloud would split the values at their commas.
    flags_file = _json_file(work / "flags.json", {"--parameters": parameters})
    template = f"--template-file-gcs-location={_template(args, parameters['command'])}"
    flags = [template, f"--region={args.region}", f"--flags-file={flags_file}", *for_gcloud]
    _gcloud("dataflow", "flex-template", "run", args.name, *flags)


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"must be {what}, not {text!r}")
        return text

    return read


def _parser() -> Parser:
    parser = Parser(prog="flex.py", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    building = actions.add_parser("build", help="build the image with Cloud Build, and write the templates")
    # Cloud Build expands a `$`, and a tag that moves would give new workers other code than the launcher's.
    image = _matching(r"\w[\w.:/-]*/[\w.-]+:(?!latest$)\w[\w.-]*", "REGISTRY/NAME:TAG, with a tag of its own")
    building.add_argument("--image", required=True, type=image, help="the image to make")
    building.add_argument("--project", help="(gcloud's default)")
    running = actions.add_parser("run", help="launch the command line after -- as a job")
    name = _matching(r"[a-z]([-a-z0-9]*[a-z0-9])?", "small letters, digits and hyphens, a letter first")
    running.add_argument("name", type=name, metavar="NAME", help="the job's name")
    running.add_argument("--region", required=True, help="such as europe-west1")
    for action in (building, running):
        folder = _matching(r"gs://.+", "a gs:// folder")
        action.add_argument("--templates", required=True, type=folder, help="the templates' gs:// folder")
    actions.add_parser("metadata", help="print a template's parameters").add_argument(
        "command", choices=TEMPLATES
    )
    return parser


def main(argv: list[str]) -> int:
    cut = argv.index("--") if "--" in argv else len(argv)
    try:
        args, others = _parser().parse_known_args(argv[:cut])
        if args.action != "run" and (extra := others + argv[cut:]):
            raise UsageError(f"`flex.py {args.action}` takes no {extra[0]}")
        with tempfile.TemporaryDirectory() as work:
            if args.action == "build":
                build(args, Path(work))
            elif args.action == "run":
                run(args, Path(work), others, argv[cut + 1 :])
            else:
                print(json.dumps(metadata(args.command), ensure_ascii=False, indent=2))
    except LinUCBError as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
