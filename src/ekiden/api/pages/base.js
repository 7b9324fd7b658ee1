"use strict";
// What the other scripts share. Text reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child));
  return element;
}

const count = (number) => Math.round(number).toLocaleString("en");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const percent = (share) => `${100 * share}%`;

function duration(seconds) {
  if (seconds < 0.00995) return `${(1000 * seconds).toFixed(1)} ms`;
  if (seconds < 0.9995) return `${count(1000 * seconds)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return seconds < 7200 ? `${count(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let apiKey = "";
try {
  apiKey = sessionStorage.getItem("key") ?? "";
} catch {} // with storage turned off, the key lasts until a reload

function rememberKey(key) {
  apiKey = key;
  try {
    sessionStorage.setItem("key", key);
  } catch {}
}

function askForKey(then) {
  byId("lock").hidden = false;
  byId("lock-error").textContent = apiKey ? "That key was refused." : "";
  byId("key").focus();
  rememberKey("");
  byId("lock").onsubmit = (event) => {
    event.preventDefault();
    rememberKey(byId("key").value.trim());
    byId("key").value = "";
    byId("lock").hidden = true;
    then();
  };
}

// Paths are relative, so that the page works under a proxy's prefix.
async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(apiKey));
  if (apiKey) headers.Authorization = `Bearer ${bytes}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refused(response.status, body?.error?.message ?? `HTTP status ${response.status}`);
}
