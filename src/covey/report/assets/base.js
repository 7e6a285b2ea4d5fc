// The page's data, and what the reader has chosen. Data reaches the page only as text nodes, never as markup.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const number = (value) => (typeof value === "number" ? String(Math.abs(value) > 999 ? Math.round(value) : Number(value.toPrecision(3))) : "none");
const count = (value) => Number(value).toLocaleString("en");

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Choices live in the address, so they outlast a reload, the browser's Back, and a newer copy of the page.
const choices = {
  get: (name) => new URLSearchParams(location.hash.slice(1)).get(name),
  set(name, value) {
    const all = new URLSearchParams(location.hash.slice(1));
    if (value === null) all.delete(name);
    else all.set(name, value);
    history.replaceState(null, "", `#${all}`);
  },
};
