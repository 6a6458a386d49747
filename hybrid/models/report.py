"""What `hybrid.patch` did, and what it did not."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any


@dataclass(repr=False)
class PatchReport:
    """By module name: `replaced` has what a module now runs, and `left` why it stays as it was.

    `notes` grows as the model runs. It has each reason for which a call missed the flat stack or its graphs.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"notes": {}, **state})  # version 1 had none

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("replaced", self.replaced), ("left", self.left)):
            groups = defaultdict(list)
            for name, text in entries.items():
                groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
            lines.append(f"{title}: {len(entries)}")
            for (pattern, text), names in groups.items():
                label = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "the model"
                lines.append(f"  {label}: {text}")
        if self.notes:
            lines += [f"notes: {len(self.notes)}", *(f"  {what}, since {why}" for why, what in self.notes.items())]
        return "\n".join(lines)
