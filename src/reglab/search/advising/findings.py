"""Choosing the advice from the final comparison, and describing it in a few sentences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import Setting
from reglab.analysis.statistics import Difference
from reglab.files import MISSING_CELL
from reglab.report.diagnosis import diagnose_no_learning
from reglab.report.formatting import format_gain
from reglab.report.search_answers import describe_evidence, format_recommendation
from reglab.search.advising.candidates import Candidate, format_override, format_overrides
from reglab.search.advising.stages import Advisor


@dataclass(frozen=True)
class Findings:
    """The result of `reglab advise`.

    Attributes:
        advisor: The advisor, after all its stages.
        comparison: The final comparison on fresh seeds.
        settings: Each final candidate's setting in `comparison`.
        combination: The result of `Advisor.combine_methods`.
    """

    advisor: Advisor
    comparison: Comparison
    settings: Mapping[Candidate, Setting]
    combination: Candidate

    @cached_property
    def has_learned(self) -> bool:
        """Whether the best network is shown to beat a constant."""
        return bool(self.comparison.best.finished) and not diagnose_no_learning(self.comparison)

    @cached_property
    def advice(self) -> Candidate:
        """The best candidate on validation, or the baseline unless `has_learned`."""
        if not self.has_learned:
            return self.advisor.baseline
        return min(self.settings, key=lambda c: self.comparison.ranked.index(self.settings[c]))

    @property
    def regularizers(self) -> str:
        """The advised regularisers, as overrides."""
        return format_overrides(self.advisor.evaluator.space.get_enabled_options(self.advice))

    def format_headline(self) -> str:
        """Name the advice. The test set decides only how confident that sounds."""
        if not self.has_learned:
            return "Nothing helps: no network is shown to beat a constant. Check the data."
        setting, comparison = self.settings[self.advice], self.comparison
        if not self.regularizers:
            scope = " among the methods tried" if self.advisor.unscreened else ""
            return f"Nothing helps{scope}: add no regulariser."
        difference = comparison.get_difference(setting, self.settings[self.advisor.baseline])
        return format_recommendation(comparison, setting, difference, self.regularizers)

    def format_detail(self) -> str:
        """Return the training options of the advice, and its test score."""
        setting, baseline = self.settings[self.advice], self.settings[self.advisor.baseline]
        options = " ".join(self.advisor.evaluator.space.get_training_overrides(self.advice))
        evidence = describe_evidence(self.comparison, setting, baseline) if setting.finished else ""
        return f"Train with {options}. {evidence}" if options else evidence

    def iterate_notes(self) -> Iterator[str]:
        """Yield what qualifies the headline. `tabulate_methods` has the rest."""
        advisor = self.advisor
        if self.advice.overrides and self.advice == advisor.default:
            yield "Those are the default regularisers: the search found nothing better."
        elif self.advice.overrides and self.advisor.baseline.epochs != self.advice.epochs:
            epochs = (
                f"{self.advice.epochs} epochs, against the baseline's {advisor.baseline.epochs}"
            )
            yield f"The gain includes that of training for {epochs}."
        if not advisor.overfits:
            yield "The network does not overfit: more units or time may do more than regularising."
        if advisor.unscreened:
            count = len(advisor.unscreened)
            yield f"The time ran out with {count} of the methods untried: raise advise.minutes."
        yield from (f"{option} could not run: {error}" for option, error in advisor.errors.items())

    def tabulate_methods(self) -> list[tuple[str, str, str]]:
        """Return each method, its outcome, and its gain within the combination."""
        advisor, rows = self.advisor, {}
        advised = advisor.evaluator.space.get_enabled_options(self.advice)
        combined = dict(self.combination.overrides)
        for option, value in (advised | combined | advised).items():
            outcome = "advised" if option in advised else "in the best combination, but not advised"
            effect = self._get_effect(option) if combined.get(option) == value else None
            rows[option] = (
                format_override(option, value),
                outcome,
                format_gain(effect, self.comparison),
            )
        for option, value in advisor.shortlist.items():
            rows.setdefault(
                option, (format_override(option, value), "promising alone", MISSING_CELL)
            )
        others = {
            "no gain alone, or less than others": advisor.screened,
            "no time to try it": advisor.unscreened,
            "could not run": list(advisor.errors),
        }
        for outcome, options in others.items():
            for option in options:
                rows.setdefault(option, (option, outcome, MISSING_CELL))
        return list(rows.values())

    def _get_effect(self, option: str) -> Difference | None:
        ablation = self.settings[self.combination.drop_option(option)]
        return self.comparison.get_difference(self.settings[self.combination], ablation)
