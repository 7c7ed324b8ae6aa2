"""The R exporter. Its files share one environment, and users get them as one script."""

from importlib import resources

_FILES = ("parts", "stats", "lme4", "glmmtmb", "nlme", "mgcv", "terms", "random", "describe", "files", "task")
_SCRIPT = """\
# Exports fits from lm, glm, glm.nb, lme4, glmmTMB, nlme and mgcv for fastresid. `fastresid exporter` prints this file.
#
#   fastresid_export(fit, "out")           # out/model.toml, out/records and out/parameters (.parquet or .csv)
#
#   task <- fastresid_task("study", id)    # study/model.toml, study/records/ and study/estimates/
#   for (r in 1:100) task$add(glmer(...), scenario = "a", replicate = r)
#   task$close()
#
# Both take `keep` and `order`, which name columns of the model frame or of `data`.

.fastresid <- local({{

{body}
list(export = export, task = task)
}})

fastresid_export <- .fastresid$export
fastresid_task <- .fastresid$task
"""


def script() -> str:
    """The whole exporter, which defines `fastresid_export` and `fastresid_task`."""
    folder = resources.files(__name__)
    return _SCRIPT.format(body="\n".join(folder.joinpath(f"{name}.R").read_text(encoding="utf-8") for name in _FILES))
