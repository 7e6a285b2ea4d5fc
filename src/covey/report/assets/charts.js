"use strict";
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

function chart({ title, note, shading, series }) {
  const plot = el("div", "plot");
  const hiding = (one) => `hide ${title}: ${one.label}`;

  function axis(name) {
    const range = choices.get(`${name} ${title}`)?.split(" ").map(Number);
    const zoom = range?.length === 2 && range.every(Number.isFinite) ? { range } : { autorange: true };
    return { gridcolor: "#edf0f3", zerolinecolor: "#d5dae0", automargin: true, ticklabelstandoff: 3, ...zoom };
  }

  const draw = () => Plotly.react(plot, series.filter((one) => !choices.get(hiding(one))).flatMap(traces), {
    margin: { l: 44, r: 8, t: 10, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#5b6675" },
    xaxis: { ...axis("xaxis"), title: { text: data.xTitle, standoff: 4 } },
    yaxis: { ...axis("yaxis"), exponentformat: "e", hoverformat: ".4~g" },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
  }, { responsive: true, displayModeBar: false, doubleClick: "autosize", showTips: false });

  function keepZoom(change) {
    if (!Object.keys(change).some((key) => key.includes("range"))) return;
    for (const name of ["xaxis", "yaxis"]) {
      const { autorange, range } = plot.layout[name];
      choices.set(`${name} ${title}`, autorange ? null : range.join(" "));
    }
  }

  function legendEntry(one) {
    const swatch = el("i");
    Object.assign(swatch.style, { color: colorOf(one), borderTopStyle: ["solid", "dashed", "dotted"][lap(one)] });
    const button = el("button", "", swatch, one.label);
    button.ariaPressed = !choices.get(hiding(one));
    button.onclick = () => {
      choices.set(hiding(one), choices.get(hiding(one)) ? null : "1");
      button.ariaPressed = !choices.get(hiding(one));
      draw();
    };
    return button;
  }

  const legend = el("div", "legend", ...series.map(legendEntry));
  return {
    card: el("div", "card", el("h3", "", title), el("p", "dim", note || "\u00a0"), plot, legend, el("p", "dim", shading)),
    start: async () => (await draw()).on("plotly_relayout", keepZoom),
  };
}
