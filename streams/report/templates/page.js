"use strict";

const REFRESH_MS = 3000;

function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  // The Clipboard API is missing from pages that come over plain HTTP from another host.
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

// Nothing moves under a reader who is selecting text, or reaching for a command.
function isInUse() {
  return !getSelection().isCollapsed || document.querySelector(".command:hover, .command :focus-visible");
}

async function refresh() {
  const offline = document.getElementById("offline");
  try {
    if (document.hidden) return;
    const response = await fetch(location.pathname, { cache: "no-store", signal: AbortSignal.timeout(10 * REFRESH_MS) });
    const main = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main[data-live]");
    offline.hidden = Boolean(main);
    if (main && !isInUse()) document.querySelector("main").replaceWith(main);
  } catch {
    offline.hidden = false;
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".command button")) copy(target);
  if (target.matches("a.dot")) reveal(target.hash);
});
reveal(location.hash);
if (document.querySelector("main[data-live]")) setTimeout(refresh, REFRESH_MS);
