"""The runs of a comparison as the lines of its charts, and what a reader must know before trusting those."""

from dataclasses import dataclass, replace

from covey.report.findings.history import held_out_sets
from covey.report.folder import Run
from covey.report.labels import bands, settings
from covey.report.page import RunPage

_WHOLE = 0.9  # of the longest run's steps
_SHAPE_THE_REWARD = ("reward_weights", "missing_eos_penalty", "non_eos_penalty", "penalty_reward_value")
_PLAYERS = ("reward ", "environment", "agent")  # which give rewards, among what a run is made from


@dataclass(frozen=True)
class Band:
    """Runs that differ only in their seeds, and went about equally far."""

    label: str
    pages: list[RunPage]
    caution: str = ""

    @property
    def lead(self) -> Run:
        return _with_its_rewards(self.pages[0])

    @property
    def seeds(self) -> list[str]:
        return [str(page.run.config.get("seed", "?")) for page in self.pages]


def bands_of(pages: list[RunPage]) -> list[Band]:
    """A run that ends early is a line of its own. In the band it would cut that short, or make its mean jump."""
    by_folder = {page.run.folder: page for page in pages}
    found = []
    for label, runs in bands(list(map(_with_its_rewards, pages))).items():
        own = [by_folder[run.folder] for run in runs]
        longest = max(page.step for page in own)
        found.append(Band(label, [page for page in own if page.step >= _WHOLE * longest]))
        for page in own:
            if page.step < _WHOLE * longest:
                caution = (
                    f"{page.run.folder} ends at step {page.step:,}, and another run of '{label}' at {longest:,}. It "
                    "is drawn apart, and left out of their mean. If it ended because it went badly, that mean flatters."
                )
                found.append(
                    Band(f"{label} ({page.run.folder.resolve().name}, to step {page.step:,})", [page], caution)
                )
    return found


def _with_its_rewards(page: RunPage) -> Run:
    """The first release did not record them, but its metrics have their names."""
    if page.run.given:
        return page.run
    logged = [name for name in page.curves.names if name.startswith("rewards/") and name.endswith("/mean")]
    names = [name.removeprefix("rewards/").removesuffix("/mean") for name in logged]
    return replace(page.run, given={f"reward {name}": "known by its name alone" for name in names})


def cautions(found: list[Band]) -> list[str]:
    said = [band.caution for band in found if band.caution]
    for band in found:
        if len(set(band.seeds)) < len(band.seeds):
            said.append(f"Some runs of '{band.label}' have the same seed, so their range is not one over seeds.")
        if len(band.pages) > 1 and not band.pages[0].run.given:
            said.append(f"The runs of '{band.label}' record neither data nor rewards' code, which may differ.")
    logging = [band for band in found if band.pages[0].curves.names]
    if _differ(logging, (*_PLAYERS, *_SHAPE_THE_REWARD)):
        said.append("These runs do not all have the same reward, so a higher line may not be a better model.")
    evaluated = [band for band in found if held_out_sets(band.pages[0].curves.names)]
    if _differ(evaluated, ("eval_dataset",)):
        said.append("These runs do not all have the same held-out prompts.")
    return said


def _differ(found: list[Band], prefixes: tuple[str, ...]) -> bool:
    """In a setting, or in anything that they are made from, where they record that."""
    each = [settings(band.lead) for band in found]
    recorded = [own for own, band in zip(each, found, strict=True) if band.pages[0].run.given]
    for name in {name for own in each for name in own if name.startswith(prefixes)}:
        values = {own.get(name) for own in (each if name in _SHAPE_THE_REWARD else recorded)}
        if len(values) > 1 or (name.startswith("reward ") and any(name not in own for own in each)):
            return True
    return False
