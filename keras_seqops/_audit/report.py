"""What `audit` returns."""

import dataclasses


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

    def __repr__(self) -> str:
        fill = f"{self.fill:.0%} of the steps are real."
        if self.ok:
            return f"Padding does not change the results. {fill}"
        lines = [f"Padding changes the results, by up to {self._difference:.2g}. {fill}"]
        if self.findings:
            rows = [("layer", "difference", "reason")]
            rows += [(f.layer, f"{f.difference:.2g}", f.reason) for f in self.findings]
            width = max(len(row[0]) for row in rows)
            lines += [f"  {layer:{width}}  {size:10}  {reason}" for layer, size, reason in rows]
        return "\n".join([*lines, f"Cure: {self._cure}"])
