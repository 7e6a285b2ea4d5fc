// Puts the page together.
"use strict";

function finding({ message, advice, consequences, first, last, current, run }) {
  const when = current ? `First seen at step ${count(first)}` : `No longer holds. Seen from step ${count(first)} to ${count(last)}`;
  const results = consequences.map((each) => el("li", "", `As a result: ${each.message}`));
  return el("div", `card ${current ? "current" : "past"}`,
    el("h3", "", message),
    ...(current ? [el("p", "", advice)] : []),
    ...(results.length ? [el("ul", "", ...results)] : []),
    el("p", "dim", run ? `${run} · ${when}` : when));
}

function table({ title, head, rows, open }) {
  const row = (tag) => (cells) => el("tr", "", ...cells.map((cell) => el(tag, "", cell)));
  const details = el("details", "card", el("summary", "", title), el("table", "", ...(head ? [row("th")(head)] : []), ...rows.map(row("td"))));
  details.open = Boolean(open) !== Boolean(choices.get(`flip ${title}`));
  details.firstChild.onclick = () => choices.set(`flip ${title}`, choices.get(`flip ${title}`) ? null : "1");
  return details;
}

function jump([name, selector]) {
  return Object.assign(el("button", "", name), { onclick: () => $(selector).scrollIntoView() });
}

// A file cannot ask whether it has changed, so the page reloads: never under the reader's hands, and ever more
// seldom as it ages, since a run that was killed leaves it live.
function follow(written) {
  const box = Object.assign(el("input"), { id: "follow", type: "checkbox", checked: !choices.get("paused"), autocomplete: "off" });
  box.onchange = () => choices.set("paused", box.checked ? null : "1");
  $("nav").append(el("label", "dim", box, ` Follow training (as of ${new Date(written).toLocaleTimeString()})`));
  const loaded = Date.now();
  let touched = -Infinity;
  for (const event of ["pointerdown", "pointermove", "keydown", "wheel", "touchmove"]) {
    addEventListener(event, () => { touched = Date.now(); }, { passive: true, capture: true });
  }
  setInterval(() => {
    const isDue = Date.now() - loaded > Math.min(Math.max(10e3, (loaded - written) / 4), 600e3);
    const isInUse = Date.now() - touched < 10e3 || getSelection().toString();
    if (box.checked && isDue && !isInUse && !document.hidden) location.reload();
  }, 1000);
}

const { figures = [], cautions = [], findings, groups = [], tables } = data;
document.title = `${data.title} · Covey`;
$("h1").append(data.title);
$("#subtitle").append(data.subtitle);
$("#figures").append(...figures.map(([name, value, when]) => el("div", "", el("span", "dim", name), el("b", "", value), el("span", "dim", when))));
$("#findings").append(...cautions.map((text) => el("div", "card caution", text)), ...findings.map(finding));
if (!findings.length) $("#findings").append(el("div", "card", data.allClear));
if (data.results) $("#results").append(table(data.results));
if (groups.length) {
  const [early, late] = earlyAndLate(groups);
  $("#advantages").append(data.advantages);
  $("#groups").append(column("Early", early), column("Late", late));
}
$("#completions").hidden = !groups.length;
$("#all-charts").hidden = !data.charts.length;
$("#tables").append(...tables.filter(({ rows }) => rows.length).map(table));
const parts = { Findings: "#findings", Charts: "#all-charts", Completions: "#completions", Settings: "#tables" };
$("nav").append(...Object.entries(parts).filter(([, selector]) => !$(selector).hidden).map(jump));
if (data.written) follow(1000 * data.written);
addEventListener("hashchange", () => location.reload()); // an address with other choices

const charts = data.charts.map(chart);
$("#charts").append(...charts.map(({ card }) => card));
// One chart at a time, so that the top of the page can be read while the rest is drawn.
(async () => {
  for (const { start } of charts) {
    await start();
    await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.dataset.drawn = "true";
})();
