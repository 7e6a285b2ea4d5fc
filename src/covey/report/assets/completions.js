"use strict";

// Each is a place among the thumbnails, so no address comes from the data.
function gallery(pictures) {
  const image = (place) => Object.assign(el("img"), { alt: "picture", src: `data:image/jpeg;base64,${data.thumbnails[place]}` });
  return pictures?.length ? [el("div", "pictures", ...pictures.map(image))] : [];
}

const asked = (prompt, pictures) => [...gallery(pictures), el("pre", "prompt", prompt)];
const block = (kind, title, text, pictures) => el("div", `turn ${kind}`, el("p", "dim", title), ...gallery(pictures), el("pre", "", text));

function branchStart({ branch, follows }) {
  const from = follows === null ? "a new chat" : follows === 0 ? "goes on from the prompt" : `goes on from turn ${follows}`;
  return el("p", "branch", `Branch ${branch}: ${from}`);
}

function turn(one) {
  const { role, name, text, pictures, reward, reasoning, calls = [], by_agent: byAgent } = one;
  if (one.number === undefined) return [el("p", "dim", text)]; // those left out
  const title = [`${one.number}. ${role}`, name, byAgent && "put there by the agent, not sampled"];
  if (typeof reward === "number") title.push(`reward ${number(reward)}`);
  return [
    ...("follows" in one ? [branchStart(one)] : []),
    ...(reasoning ? [block("reasoning", `${one.number}. reasoning`, reasoning)] : []),
    block(role === "assistant" && !byAgent ? "policy" : "reply", title.filter(Boolean).join(" · "), text, pictures),
    ...calls.map((call) => block("call", `${one.number}. tool call`, call)),
  ];
}

function end({ turns, failure, ending }) {
  const where = turns?.length ? ` after turn ${turns.at(-1).number}` : "";
  const why = failure === undefined ? [] : [el("p", "ending failure", `Failed${ending ? "" : where}, and not trained on:`), el("pre", "failure", failure)];
  return ending ? [el("p", "ending", `Ended${where}. ${ending}`), ...why] : why;
}

function completion(one) {
  const { prompt, pictures, text, turns, failure, reward, rewards, advantage, finished, extra } = one;
  const failed = failure !== undefined;
  const isScored = failed || [reward, advantage].some((value) => typeof value === "number") || Object.keys(rewards ?? {}).length;
  const facts = isScored ? [el("b", "", failed ? "failed" : `reward ${number(reward)}`)] : [];
  if (typeof advantage === "number") facts.push(el("b", "", `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`));
  for (const [name, value] of Object.entries(failed ? {} : rewards ?? {})) facts.push(el("span", "", `${name} ${number(value)}`));
  for (const [name, value] of Object.entries(extra)) facts.push(el("span", "", `${name}: ${value}`));
  if (finished === false && !failed) facts.push(el("span", "", "cut off"));
  const sign = advantage > 0 ? "up" : advantage < 0 ? "down" : "";
  const own = prompt === undefined ? [] : asked(prompt, pictures);
  const body = turns?.length ? turns.flatMap(turn) : [el("pre", "", text)];
  return el("div", `completion ${sign}`, el("div", "dim", ...facts), ...own, ...body, ...end(one));
}

// A choice is a place in completions.jsonl. As that file grows the page holds other groups, so the nearest stands in.
function chosenGroup(title) {
  const at = parseInt(choices.get(title), 10);
  return Number.isNaN(at) ? undefined : data.groups.reduce((a, b) => (Math.abs(b.at - at) < Math.abs(a.at - at) ? b : a));
}

function column(title, usual) {
  const names = data.groups.map((group) => `Step ${group.step} · ${group.split} · ${group.prompt.slice(-60)}`);
  const select = el("select", "", ...names.map((name) => el("option", "", name)));
  const body = el("div");
  select.ariaLabel = `${title} group`;
  select.setAttribute("autocomplete", "off"); // or the browser restores the picker, and not what is under it

  function show() {
    const group = chosenGroup(title) ?? usual;
    const { prompt, pictures, completions, total } = group;
    select.selectedIndex = data.groups.indexOf(group);
    body.replaceChildren(...asked(prompt, pictures), ...completions.map(completion));
    if (choices.get(title) && String(group.at) !== choices.get(title)) {
      body.prepend(el("p", "dim", "The page no longer holds the group that you chose. This is the nearest."));
    }
    if (total > completions.length) body.append(el("p", "dim", `The best and worst ${completions.length} of ${total}.`));
  }

  select.onchange = () => {
    choices.set(title, data.groups[select.selectedIndex].at);
    if ($("#follow")?.checked) $("#follow").click(); // a newer page may not hold this group
    show();
  };
  show();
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
