"""A run's report as one HTML page, and as the last lines in the terminal."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from dinexport.evaluation import TITLES, summary


def _image(figure: Figure) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _plots(report: dict[str, Any]) -> dict[str, str]:
    figures = {
        name: Figure((4.2, 3.4), layout="constrained") for name in ("Calibration on test", "Log loss", "Validation AUC")
    }
    calibration, loss, auc = (figure.add_subplot(title=name) for name, figure in figures.items())
    for label, own in report["labels"].items():
        predicted, observed = ([each[key] for each in own["calibration"]] for key in ("predicted", "observed"))
        calibration.plot(predicted, observed, "o-", label=f" {label}".replace("$", r"\$"))  # Else _ and $ are markup.
    lowest = report["calibration"][0]["predicted"]
    calibration.axline((lowest, lowest), slope=1, color="grey", linestyle=":")
    calibration.legend()
    calibration.set(xlabel="Predicted rate, by tenths of the rows", ylabel="Observed rate")

    epochs = report["epochs"]
    numbers = [each["epoch"] for each in epochs]
    sampled = report["config"]["training"]["negative_rate"] < 1
    loss.plot(numbers, [each["train_logloss"] for each in epochs], "o-", label="Training" + ", down-sampled" * sampled)
    loss.plot(numbers, [each["validation"]["logloss"] for each in epochs], "o-", label="Validation")
    auc.plot(numbers, [each["validation"]["auc"] for each in epochs], "o-", color="C1")
    for axes in (loss, auc):
        axes.axvline(report["best_epoch"], color="grey", linestyle=":", label="The epoch that was kept")
        axes.set(xlabel="Epoch", xticks=numbers[:: len(numbers) // 12 + 1])
    loss.legend()
    return {name: _image(figure) for name, figure in figures.items()}


def _subject(report: dict[str, Any]) -> str:
    """Which model the figures are of."""
    warm, through = report.get("warm_start"), report.get("trained_through")
    start = f"went on from the run that made {warm['model_version']}" if warm else "started from nothing"
    trained = f"It {start}, and was trained on rows up to {report['splits']['train']['to']}."
    if not report["model_version"]:
        return f"The figures are of a model for which no bundle was written. {trained}"
    if through:
        return (
            f"The figures are of the model before its last training. {trained} The bundle, {report['model_version']}, "
            f"was then trained on through {through}, so no row is left to test it on."
        )
    return f"The figures are of the model in the bundle, {report['model_version']}. {trained}"


def report_page(report: dict[str, Any]) -> str:
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    config = json.dumps(report["config"], indent=1, ensure_ascii=False)
    parts = {"plots": _plots(report), "config": config, "subject": _subject(report), "titles": TITLES}
    return str(template.render(report=report, **parts))


def closing_lines(report: dict[str, Any], page: Path, bundle: Path | None) -> str:
    """A verdict against the model comes first and last. Only one for it ends with how to serve the bundle."""
    verdict = report["verdict"]
    lines = [verdict["headline"], *(f"  {each}" for each in verdict["reasons"] + verdict["cautions"]), _subject(report)]
    for label, own in report["labels"].items():
        of_label = f" for {label}" * (len(report["labels"]) > 1)
        lines += [f"Test{of_label}: {summary(own['test'])}", f"Item popularity{of_label}: {summary(own['popularity'])}"]
    if verdict["passed"]:
        return "\n".join([*lines, f"The report is {page}. Serve the model with: dinserve serve {bundle}"])
    return "\n".join([*lines, f"The report is {page}.", verdict["headline"]])
