"""What `audit` returns."""

import dataclasses

from keras_seqops._models.plan.diagnostics import Entry

_CAUTION = "Weights that were trained with padding may rely on it, so evaluate after converting."


@dataclasses.dataclass(frozen=True)
class Finding:
    layer: str
    difference: float  # the largest, from what a sequence gets alone
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    ok: bool
    fill: float
    findings: list[Finding]
    _difference: float = 0.0
    _cure: str = ""
    layers: list[Entry] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        fill = f"{self.fill:.0%} of the steps are real."
        strategies = _table(
            "runs", [(entry.layer, entry.runs, entry.reason) for entry in self.layers]
        )
        if self.ok:
            verdict = f"Padding does not change the results. {fill}"
            return "\n".join([verdict, *strategies, *[_CAUTION] * bool(strategies)])
        verdict = f"Padding changes the results, by up to {self._difference:.2g}. {fill}"
        found = [(f.layer, f"{f.difference:.2g}", f.reason) for f in self.findings]
        return "\n".join(
            [verdict, *_table("difference", found), *strategies, _CAUTION, f"Cure: {self._cure}"]
        )


def _table(heading: str, rows: list[tuple[str, str, str]]) -> list[str]:
    rows = [("layer", heading, "reason"), *rows] if rows else []
    first, second = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
    return [f"  {layer:{first}}  {middle:{second}}  {reason}" for layer, middle, reason in rows]
