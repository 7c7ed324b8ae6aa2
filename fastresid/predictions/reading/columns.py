"""The usual names of columns in NONMEM's, Monolix's, nlmixr2's and fastresid's own tables."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, choose, listing
from fastresid.io.nonmem import NonmemSource
from fastresid.io.sources import Source
from fastresid.io.values.columns import Role, find_column, is_number, require_column

MEANINGS = {
    "conditional": "at each subject's estimated random effects",
    "typical": "at random effects of zero",
    "marginal": "averaged over the random effects",
    "loo": "given the subject's other records",
    "sequential": "given the subject's earlier records",
}
TARGETS = {"individual": "conditional", "population": "typical"} | {name: name for name in MEANINGS}
ENDPOINTS = ("DVID", "YTYPE", "endpoint", "ObsName", "CMT")
MAX_ENDPOINTS = 50
OCCASIONS = ("OCC", "occasion", "PERIOD", "VISIT", "DAY", "CYCLE")
_DENIALS = ("dose", "merged")  # declared as dose=none, and never given a column
# In order of preference.
_USUAL = {
    "subject": ("ID", "subject", "USUBJID", "SUBJID", "subject_id", "cluster"),
    "time": ("TIME", "IVAR", "xsim"),
    "observed": ("DV", "observed", "observation", "outcome", "conc", "concentration", "y", "obs"),
    "trials": (),
    "endpoint": (),
    "replicate": (),
    "conditional": (
        "IPRED",
        "IPRE",
        "CIPRED",
        "CIPREDI",
        "indivPred_mode",
        "indPred_mode",
        "indivPredMode",
        "individual_mean",
    ),
    "typical": ("PRED", "popPred", "population_mean"),
    "marginal": ("EPRED", "meanPred"),
    "loo": (),
    "sequential": (),
}
_SIMULATED = ("ysim", "simulated", "sdv")
CENSORING = ("CENS", "BLQ", "BQL", "censored")
_REPLICATES = ("sim.id", "REP", "replicate", "IREP", "ISIM", "NSIM", "draw", "iter", "sim")
_RESULT = re.compile(rf"({'|'.join(MEANINGS)})_(mean|variance|[a-z]+_resid)")


def first_of(source: Source, *names: str) -> str | None:
    return next(filter(None, (find_column(name, source.names, source.description) for name in names)), None)


def all_of(source: Source, *names: str) -> list[str]:
    return list(filter(None, (first_of(source, name) for name in names)))


def _usual(source: Source, role: str) -> str | None:
    if role == "observed" and isinstance(source, NonmemSource):
        return first_of(source, "DV")  # NONMEM's Y is a prediction
    return first_of(source, *_USUAL[role], *([f"{role}_mean"] if role in MEANINGS else []))


def has_one_endpoint(source: Source, given: Mapping[str, str]) -> bool:
    """Whether the user said so, with endpoint=none."""
    return given.get("endpoint", "").casefold() == "none" and not source.has("none")


def _renamed_outcome(source: Source) -> str | None:
    """NONMEM appends DV, under the name that $INPUT gave it, before PRED RES WRES. RES must bear that out."""
    labels = source.labels if isinstance(source, NonmemSource) else source.names
    if len(labels) < 4 or [name.strip().upper() for name in labels[-3:]] != ["PRED", "RES", "WRES"]:
        return None
    table = source.read(dict.fromkeys(labels[-4:-1], Role.NUMBER))
    if not all(is_number(kind) for kind in table.schema.types):
        return None
    outcome, prediction, residual = (table[name].to_numpy() for name in labels[-4:-1])
    fits = np.abs(outcome - prediction - residual) <= 1e-3 * (np.abs(outcome) + np.abs(prediction))
    scored = np.abs(residual) > 0
    return labels[-4] if scored.any() and fits[scored].all() else None


def is_residual_table(source: Source) -> bool:
    """Whether `fastresid residuals` made it."""
    return "row" in source.names and any(map(_RESULT.fullmatch, source.names))


def copied_columns(source: Source) -> list[str]:
    """Of a residual table: the by, cluster, outcome, trials and kept columns, in that order."""
    return [name for name in source.names[source.names.index("row") + 1 :] if not _RESULT.fullmatch(name)]


def cluster_columns(source: Source, outcome: str) -> list[str]:
    """The by and cluster columns of a residual table, which it does not tell apart."""
    copied = copied_columns(source) if is_residual_table(source) else []
    return copied[: copied.index(outcome)] if outcome in copied else []


def subject_columns(source: Source, name: str) -> list[str]:
    """One column, or several joined as in `replicate:herd`."""
    parts = [name] if source.has(name) else name.split(":")
    return [require_column(part, source.names, source.description) for part in parts]


def _outcome_of_residuals(source: Source) -> dict[str, str]:
    """The outcome column, with its trials, that reproduces the table's own residuals."""
    pairs = [(f"{t}_mean", f"{t}_{kind}_resid") for kind in ("response", "pearson", "deviance") for t in MEANINGS]
    pair = next((pair for pair in pairs if set(pair) <= set(source.names)), None)
    if pair is None:
        return {}
    copied = copied_columns(source)
    table = source.read(dict.fromkeys((*copied, *pair), Role.VALUE))
    table = table.filter(table[pair[0]].is_valid()) if table[pair[0]].null_count else table
    numeric = [f.name for f in table.schema if is_number(f.type) or pa.types.is_boolean(f.type)]
    values = {name: table[name].cast(pa.float64(), safe=False).to_numpy() for name in numeric}
    if not set(pair) <= set(values):
        return {}

    def fits(name: str, trials: str | None, rows: slice) -> bool:
        outcome, mean, residual = (values[column][rows] for column in (name, *pair))
        with np.errstate(all="ignore"):
            outcome = outcome / values[trials][rows] if trials else outcome
            if "response" in pair[1]:
                return bool(np.all(np.abs(outcome - mean - residual) <= 1e-9 * (np.abs(mean) + np.abs(residual))))
            return bool(
                np.all((np.sign(outcome - mean) == np.sign(residual)) | np.isclose(outcome, mean, rtol=1e-7, atol=0))
            )

    stages = (slice(1000), slice(None))  # the first rows markers out most columns cheaply
    for name, after in zip(copied, [*copied[1:], ""], strict=True):
        plain = name in values and all(fits(name, None, rows) for rows in stages)
        share = {name, after} <= values.keys() and all(fits(name, after, rows) for rows in stages)
        # Signs alone cannot tell successes from proportions, where any success exceeds the mean.
        if share and plain and np.any((values[name] > 0) & (values[after] != 1)):
            return {}
        if plain or share:
            return {"observed": name} | ({} if plain else {"trials": after})
    return {}


def _given(source: Source, given: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for word, name in given.items():
        if word == "endpoint" and has_one_endpoint(source, given):
            continue
        if word in _DENIALS:
            if name.casefold() != "none":
                raise FastresidError(f"{word}={name} cannot name a column. Say {word}=none, or leave it out.")
            continue
        role = TARGETS.get(choose("role", word, _USUAL | TARGETS), word)
        column = subject_columns(source, name)[-1] if role == "subject" else name
        found[role] = require_column(column, source.names, source.description)
        for other in MEANINGS.keys() - {role} if role in MEANINGS else ():
            monolix = other == "conditional" and found[role].strip().casefold().startswith(("indivpred", "indpred"))
            if monolix or found[role] in all_of(source, *_USUAL[other], f"{other}_mean"):
                raise FastresidError(
                    f"Column {name!r} of {source.description} is the prediction {MEANINGS[other]}, so it cannot "
                    f"stand in for the {word} one. Choose its own target, or rename the column if it is misnamed."
                )
    return found


def find_roles(source: Source, given: Mapping[str, str], *, simulates: str | None = None) -> dict[str, str]:
    """The column of each role and target that the table has. The outcome is required.

    simulates: of a simulation, the name of the observed table's outcome.
    """
    simulated = simulates is not None
    found = _given(source, given)
    if is_residual_table(source):
        found = found if "observed" in found else _outcome_of_residuals(source) | found
        if "observed" not in found:
            raise FastresidError(
                f"Cannot tell which column of {source.description} is the outcome. Make it with the kinds mean and "
                "response, or name the column with --column observed=NAME (and trials=NAME for a binomial)."
            )
        if clusters := cluster_columns(source, found["observed"]):
            found.setdefault("subject", clusters[0])
    if (
        simulated
        and "observed" not in found
        and (name := first_of(source, *(["sim"] if source.has("sim.id") else []), *_SIMULATED))
    ):
        found["observed"] = name
    monolix = [k for k, name in enumerate(source.names) if name.strip().casefold().startswith("poppred")]
    if monolix and monolix[0] > 1 and not source.has("DV") and source.has("time"):
        # Monolix puts the observation, under its own name, just before the predictions.
        before = source.names[monolix[0] - 1]
        if before not in all_of(source, "id", "time", *_USUAL["conditional"]):
            found.setdefault("observed", before)
    for role in _USUAL:
        if role not in found and (name := _usual(source, role)):
            found[role] = name
    if source.has("individual") and source.has("population"):  # either alone may well be a label
        found = dict(zip(("conditional", "typical"), all_of(source, "individual", "population"), strict=True)) | found
    if "observed" not in found:
        if not (name := first_of(source, simulates) if simulates else _renamed_outcome(source)):
            raise missing(source, "observed", "outcome (DV)")
        found["observed"] = name
    if simulated and (names := [name for name in all_of(source, *_REPLICATES) if name != found["observed"]]):
        found.setdefault("replicate", names[0])
    return found


def missing(source: Source, role: str, what: str) -> FastresidError:
    return FastresidError(
        f"There is no {what} in {source.description}, whose columns are {listing(source.names)}. "
        f"Add it, or name its column with --column {role}=NAME."
    )


def prediction_column(source: Source, roles: Mapping[str, str], target: str) -> str:
    if target == "population" and is_residual_table(source):
        raise FastresidError(
            f"For a GLMM, as in {source.description}, 'population' could mean 'typical' (random effects at zero) or "
            "'marginal' (averaged over them). Name one of those."
        )
    role = TARGETS[target]
    if role not in roles:
        usual = () if is_residual_table(source) else _USUAL[role][:2]
        raise missing(source, target, f"{target} prediction ({' or '.join(usual) or role + '_mean'})")
    return roles[role]


def targets_in(source: Source, given: Mapping[str, str]) -> list[str]:
    """The targets that a table has predictions for, in the words of its field."""
    roles = find_roles(source, given)
    words = {} if is_residual_table(source) else {"typical": "population", "conditional": "individual"}
    if found := [word for role, word in (words | {r: words.get(r, r) for r in MEANINGS}).items() if role in roles]:
        return found
    raise missing(source, "population", "prediction (PRED, IPRED or a column of means)")
