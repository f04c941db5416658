// What the chat and the memory view share, the API key, and the polling of /memory.
"use strict";
const IS_MEMORY_PAGE = location.pathname.endsWith("/memory");
// The server's routes, also under a proxy's prefix.
const ROOT = location.origin + location.pathname.replace(/\/(memory)?$/, "");
const find = (selector) => document.querySelector(selector);
const count = (number) => number.toLocaleString("en-US");

// Strings become text nodes, so nothing that a client sent or a model wrote is ever read as markup.
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function call(path, options = {}) {
  const key = sessionStorage.getItem("tonnage-key");
  const headers = { Accept: "application/json", ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(ROOT + path, { ...options, headers, cache: "no-store" });
}

function say(text, bad) {
  const status = find("#status");
  status.className = bad ? "bad" : "soft";
  if (status.textContent !== text) status.textContent = text;
}

async function refresh() {
  try {
    const reply = await call("/memory");
    if (reply.status === 401) {
      const hadKey = Boolean(sessionStorage.getItem("tonnage-key"));
      find("main").hidden = true;
      find("#unlock").hidden = false;
      find("#key").focus();
      return say(hadKey ? "Wrong key" : "Locked", hadKey);
    }
    const report = await reply.json();
    if (!reply.ok) throw new Error(report.message);
    find("#model").textContent = `${report.model} · ${report.plan.model.architecture}`;
    renderMemory(report);
    find("#chat").hidden = IS_MEMORY_PAGE || !report.chats;
    if (find("main").hidden) {
      find("main").hidden = false;
      find("#prompt").focus();
    }
    say("Live", false);
  } catch (error) {
    say(`Not updating: ${error.message}`, true);
  }
  // An animation frame never comes in a hidden tab, which so stops asking.
  setTimeout(() => requestAnimationFrame(refresh), 1000);
}

find("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("tonnage-key", find("#key").value);
  find("#unlock").hidden = true;
  refresh();
});
refresh();
