"""Tells fastresid's own results from records. Their columns decide, since a CSV has no other place for a mark."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastresid.errors import FastresidError

_PREDICTION = re.compile(r"(conditional|typical|marginal|loo|sequential)_(mean|variance|log_density|[a-z]+_resid)")
_COLUMNS = [
    ("summarize", {"target", "pearson_chi2", "df_rule"}),
    ("check", {"check", "target", "p_value"}),
    ("loglik", {"n_missing", "loglik", "method", "status"}),
    ("study", {"n_planned", "n_analysed"}),
    ("npde", {"simulated_mean", "npd", "npde"}),
    ("vpc", {"simulated_low", "simulated_median", "simulated_high"}),
    ("compare", {"model", "target", "scale", "n_records"}),
    ("compare", {"model", "reference", "mse_difference"}),
    ("compare", {"model", "reason", "n_rows"}),
    ("compare", {"model", "definition", "epsilon_shrinkage"}),
]


def written_by(names: Sequence[str]) -> str | None:
    """The command whose result has these columns, if any."""
    if list(names[:2]) == ["draw", "row"]:
        return "simulate"
    if names[0] == "row" and any(map(_PREDICTION.fullmatch, names)):
        return "residuals"
    if names[0] == "model" and "observed" in names and any(name.endswith("_response_resid") for name in names):
        return "compare"
    return next((command for command, columns in _COLUMNS if columns.issubset(names)), None)


def refuse_stray_results(files: Mapping[Path, Sequence[str]], *, as_records: bool) -> None:
    """Refuse a result among files of another kind. Of several results, only simulations can serve `as_records`."""
    commands = {path: written_by(names) for path, names in files.items()}
    mixed = len(set(commands.values())) > 1
    for path, command in commands.items():
        if command and (mixed or (as_records and command != "simulate")):
            raise FastresidError(
                f"{path} has the columns of a result of `fastresid {command}`, and would be read together with the "
                "other files. Move it elsewhere, or name only the files that you mean."
            )
