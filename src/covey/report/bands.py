"""The runs of a comparison as the lines of its charts, and what a reader must know before trusting those."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from covey.report.folder import Run
from covey.report.labels import bands, settings
from covey.report.names import decides_the_reward, reward_functions
from covey.report.page import RunPage


@dataclass(frozen=True)
class Band:
    """Runs that differ only in their seeds, and went equally far."""

    label: str
    pages: list[RunPage]
    caution: str = ""

    @cached_property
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
        found.append(Band(label, [page for page in own if page.step == longest]))
        for page in own:
            if page.step < longest:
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
    names = reward_functions(page.curves.names).values()
    return replace(page.run, given={f"reward {name}": "known by its name alone" for name in names})


def cautions(found: list[Band]) -> list[str]:
    said = [band.caution for band in found if band.caution]
    for band in found:
        if len(set(band.seeds)) < len(band.seeds):
            said.append(f"Some runs of '{band.label}' have the same seed, so their range is not one over seeds.")
        if len(band.pages) > 1 and not band.pages[0].run.given:
            said.append(f"The runs of '{band.label}' record neither data nor rewards' code, which may differ.")
        said += [f"{page.run.folder}: {caution}" for page in band.pages for caution in page.cautions]
    rewarded = [band for band in found if "reward" in band.pages[0].curves.names]
    if _differ(rewarded, decides_the_reward):
        said.append("These runs do not all have the same reward, so a higher line may not be a better model.")
    taught = [band for band in found if band.lead.has_teacher]
    if _differ(taught, lambda name: name == "beta" or name.startswith("teacher")):
        said.append(
            "These runs do not all have the same teacher and beta, so their divergences are of different things."
        )
    evaluated = [band for band in found if any(name.startswith("eval_") for name in band.pages[0].curves.names)]
    if _differ(evaluated, lambda name: "eval_dataset" in name):
        said.append("These runs do not all have the same held-out prompts.")
    return said


def _differ(found: list[Band], counts: Callable[[str], bool]) -> bool:
    """In what they have recorded. Beside a folder of the first release, that is their options and rewards' names."""
    are_all_recorded = all(band.pages[0].run.given for band in found)

    def recorded(run: Run) -> dict[str, str]:
        names = {name: "" for name in run.given if name.startswith("reward ")}
        known = settings(run if are_all_recorded else replace(run, given=names))
        return {name: value for name, value in known.items() if counts(name)}

    return any(recorded(band.lead) != recorded(found[0].lead) for band in found)
