"""A user's penalty. `ast.unparse` writes its f-string differently in each Python version."""

from reglab import Penalty


class Quartic(Penalty):
    def __init__(self, strength):
        super().__init__()
        limits = {"strength": 1}
        if strength > limits["strength"]:
            raise ValueError(f"strength={strength!r:>6} isn't below {limits['strength']}\n")
        self.strength = strength

    def forward(self, step):
        return self.strength * sum(weight.pow(4).sum() for weight in step.weights.matrices)
