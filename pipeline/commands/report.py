"""`linucb report`: one self-contained HTML page about a model. A local one is read without Beam."""

import os

from linucb.errors import UsageError
from linucb.io.store import ModelStore
from linucb.report.page import Report
from pipeline.display.terminal import print_json, print_table, say
from pipeline.experiment import check_output, write_file
from pipeline.options.judging import ReportOptions


def run(options: ReportOptions) -> None:
    if not options.output.lower().endswith((".html", ".htm")):
        raise UsageError(f"--output must name an .html file, not {options.output}")
    check_output(options.output, [options.model])
    model = ModelStore(options.model).load()
    catalogue = None
    if options.catalogue:
        from linucb.io.catalogue import CatalogueFile  # the readers are slow to import

        catalogue = CatalogueFile(options.catalogue, model.settings, options.reading, keep=False).current()
    report = Report(os.path.basename(options.model), model, catalogue)
    lift = None
    if options.log:
        from pipeline.commands.lift import measured  # the readers are slow to import

        lift = measured(options, model.settings)[0]
    write_file(options.output, report.html(lift))
    summary = {"output": options.output, "arms": len(model.arm_names), "events": model.events}
    if options.json:
        effects = report.contrasts.of_items()
        summary["effects"] = effects.to_json() if effects else []
        print_json(summary | {"warnings": report.warnings, "lift": lift and lift.to_json()})
    else:
        print_table([*summary.items(), *([("lift", f"{lift.verdict}: {lift.reason}")] if lift else [])])
    for warning in report.warnings:
        say(f"warning: {warning}")
