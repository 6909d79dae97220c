"""A run's report as one HTML page."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure


def _image(figure: Figure) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _plots(report: dict[str, Any]) -> dict[str, str]:
    figures = {
        name: Figure((4.2, 3.4), layout="constrained") for name in ("Calibration on test", "Log loss", "Validation AUC")
    }
    calibration, loss, auc = (figure.add_subplot(title=name) for name, figure in figures.items())
    predicted, observed = ([each[key] for each in report["calibration"]] for key in ("predicted", "observed"))
    calibration.plot(predicted, observed, "o-")
    calibration.axline((predicted[0], predicted[0]), slope=1, color="grey", linestyle=":")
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


def report_page(report: dict[str, Any]) -> str:
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    config = json.dumps(report["config"], indent=1, ensure_ascii=False)
    return str(template.render(report=report, plots=_plots(report), config=config))
