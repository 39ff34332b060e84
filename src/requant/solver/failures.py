"""How solving can fail."""

from collections.abc import Iterable

from requant.errors import ModelError
from requant.solver.constraints import Constraint


class ConflictError(ModelError):
    """Some facts cannot all hold. It names each, and where it came from."""

    def __init__(self, headline: str, facts: Iterable[Constraint], advice: str) -> None:
        self.facts = tuple(facts)
        super().__init__(headline, self.facts, advice)

    def __str__(self) -> str:
        headline, _, advice = self.args
        lines = sorted({f"  {fact.anchor}: {fact}" for fact in self.facts})
        return "\n".join([headline, *lines, advice])


class UnknownRangeError(ModelError):
    """No fact gives these tensors a finite range."""

    def __init__(self, tensors: Iterable[str]) -> None:
        self.tensors = tuple(sorted(set(tensors)))
        super().__init__(self.tensors)

    def __str__(self) -> str:
        lines = (f"  {tensor}" for tensor in self.tensors)
        advice = "Give each a range in a recipe, or cut it off with --inputs or --outputs."
        return "\n".join(["These tensors have no finite range:", *lines, advice])
