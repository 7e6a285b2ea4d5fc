// Builds the page from its JSON. Data reaches the page only as text nodes, never as markup.
(() => {
  "use strict";
  const data = JSON.parse(document.getElementById("data").textContent);
  const $ = (selector) => document.querySelector(selector);
  const number = (value) => (typeof value === "number" ? String(Number(value.toPrecision(3))) : "none");

  function el(tag, className, ...children) {
    const node = document.createElement(tag);
    if (className) node.className = className;
    node.append(...children);
    return node;
  }

  function finding({ message, advice, first, last, current, run }) {
    const [from, to] = [first, last].map((step) => step.toLocaleString("en"));
    const when = current ? `First seen at step ${from}` : `No longer holds. Seen from step ${from} to ${to}`;
    return el("div", `card ${current ? "current" : "past"}`,
      el("h3", "", message), el("p", "", advice), el("p", "dim", run ? `${run} · ${when}` : when));
  }

  const lap = (series) => Math.floor(series.color / data.colors.length) % 3;
  const colorOf = (series) => data.colors[series.color % data.colors.length];

  function traces(series) {
    const color = colorOf(series);
    const common = { x: series.x, mode: "lines" };
    const edge = { ...common, hoverinfo: "skip", line: { width: 0.7, color: `${color}55` } };
    const line = {
      ...common,
      y: series.mean,
      // Plotly reads a name as a subset of HTML.
      name: series.label.replace(/[&<>%$]/g, (c) => `&#${c.charCodeAt(0)};`),
      mode: series.x.length <= 25 ? "lines+markers" : "lines",
      line: { width: 1.7, color, dash: ["solid", "dash", "dot"][lap(series)] },
      marker: { size: 5 },
    };
    if (!series.low) return [line];
    return [{ ...edge, y: series.low }, { ...edge, y: series.high, fill: "tonexty", fillcolor: `${color}26` }, line];
  }

  function chart({ title, note, series }) {
    const plot = el("div", "plot");
    const legend = el("div", "legend");
    const draw = () => {
      const axis = { gridcolor: "#edf0f3", zerolinecolor: "#d5dae0", automargin: true, ticklabelstandoff: 3 };
      const shown = series.filter((one) => !one.hidden);
      Plotly.react(plot, shown.flatMap(traces), {
        margin: { l: 44, r: 8, t: 10, b: 36 },
        font: { family: "system-ui, sans-serif", size: 11, color: "#5b6675" },
        xaxis: { ...axis, title: { text: data.xTitle, standoff: 4 } },
        yaxis: { ...axis, exponentformat: "e", hoverformat: ".4~g" },
        showlegend: false,
        hovermode: "x unified",
        hoverlabel: { namelength: -1 },
        dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
      }, { responsive: true, displayModeBar: false });
    };
    for (const one of series) {
      const swatch = el("i");
      Object.assign(swatch.style, { color: colorOf(one), borderTopStyle: ["solid", "dashed", "dotted"][lap(one)] });
      const button = el("button", "", swatch, one.label);
      button.ariaPressed = true;
      button.onclick = () => {
        one.hidden = !one.hidden;
        button.ariaPressed = !one.hidden;
        draw();
      };
      legend.append(button);
    }
    return { draw, card: el("div", "card", el("h3", "", title), el("p", "dim", note || "\u00a0"), plot, legend) };
  }

  // Each is a place among the thumbnails, so no address comes from the data.
  function gallery(pictures) {
    const image = (place) => Object.assign(el("img"), { alt: "picture", src: `data:image/jpeg;base64,${data.thumbnails[place]}` });
    return pictures?.length ? [el("div", "pictures", ...pictures.map(image))] : [];
  }

  const asked = (prompt, pictures) => [...gallery(pictures), el("pre", "prompt", prompt)];

  function turn({ role, text, pictures, reward }) {
    const title = typeof reward === "number" ? `${role} · reward ${number(reward)}` : role;
    return el("div", role === "assistant" ? "turn" : "turn reply", el("p", "dim", title), ...gallery(pictures), el("pre", "", text));
  }

  function completion({ prompt, pictures, text, turns, failure, reward, rewards, advantage, finished, extra }) {
    const failed = failure !== undefined;
    const isScored = failed || [reward, advantage].some((value) => typeof value === "number") || Object.keys(rewards ?? {}).length;
    const facts = isScored ? [el("b", "", failed ? "failed" : `reward ${number(reward)}`)] : [];
    if (typeof advantage === "number") facts.push(el("b", "", `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`));
    for (const [name, value] of Object.entries(failed ? {} : rewards ?? {})) facts.push(el("span", "", `${name} ${number(value)}`));
    for (const [name, value] of Object.entries(extra)) facts.push(el("span", "", `${name}: ${value}`));
    if (finished === false && !failed) facts.push(el("span", "", "cut off"));
    const sign = advantage > 0 ? "up" : advantage < 0 ? "down" : "";
    const body = turns?.length ? turns.map(turn) : [el("pre", "", text)];
    if (prompt !== undefined) body.unshift(...asked(prompt, pictures));
    if (failed) body.push(el("pre", "failure", failure));
    return el("div", `completion ${sign}`, el("div", "dim", ...facts), ...body);
  }

  function column(title, chosen) {
    const names = data.groups.map((group) => `Step ${group.step} · ${group.split} · ${group.prompt.slice(-60)}`);
    const select = el("select", "", ...names.map((name) => el("option", "", name)));
    const body = el("div");
    select.ariaLabel = `${title} group`;
    select.selectedIndex = data.groups.indexOf(chosen);
    select.onchange = () => {
      const { prompt, pictures, completions, total } = data.groups[select.selectedIndex];
      body.replaceChildren(...asked(prompt, pictures), ...completions.map(completion));
      if (total > completions.length) body.append(el("p", "dim", `The best and worst ${completions.length} of ${total}.`));
    };
    select.onchange();
    return el("div", "card", el("h3", "", title), select, body);
  }

  // The same prompt at both ends shows most clearly what changed.
  function earlyAndLate(groups) {
    const [first, last] = [groups[0], groups.at(-1)];
    const isSame = (a, b) => a.prompt === b.prompt && String(a.pictures) === String(b.pictures);
    for (const early of groups.filter((group) => group.step === first.step)) {
      const late = groups.find((group) => group !== early && group.step === last.step && isSame(group, early));
      if (late) return [early, late];
    }
    return [first, last];
  }

  document.title = `${data.title} · Covey`;
  $("h1").append(data.title);
  $("#subtitle").append(data.subtitle);
  $("#figures").append(...data.figures.map(([name, value]) => el("div", "", el("span", "dim", name), el("b", "", value))));
  $("#findings").append(...data.findings.map(finding));
  if (!data.findings.length) {
    $("#findings").append(el("div", "card", data.charts.length ? "No findings: none of the usual signs of trouble." : "Nothing logged yet."));
  }
  if (data.groups.length) {
    const [early, late] = earlyAndLate(data.groups);
    $("#groups-title").hidden = false;
    $("#groups").append(column("Early", early), column("Late", late));
  }
  for (const [title, rows] of Object.entries(data.tables)) {
    const table = el("table", "", ...rows.map((row) => el("tr", "", ...row.map((cell) => el("td", "", cell)))));
    if (rows.length) $("#tables").append(el("details", "card", el("summary", "", title), table));
  }
  const charts = data.charts.map(chart);
  $("#charts").append(...charts.map(({ card }) => card));
  // One chart at a time, so that the top of the page can be read while the rest is drawn.
  (async () => {
    for (const { draw } of charts) {
      draw();
      await new Promise((resolve) => setTimeout(resolve));
    }
    document.body.dataset.drawn = "true";
  })();
})();
