// Sends the forms that cancel, retry, pause and resume without leaving the page, and shows the server's answer.

import { refresh } from "./live.js";

const SHOWN_MS = 6000;
const NO_ANSWER = "The dashboard's server did not answer, so the change may or may not have been made.";

const toast = document.getElementById("toast");
const pending = new Set();
let timer;

function say(text, failed = false) {
  clearTimeout(timer);
  toast.textContent = text;
  toast.classList.toggle("bad", failed);
}

async function send(target) {
  say("Working…");
  try {
    const response = await fetch(target, { method: "POST" });
    say(await response.text(), !response.ok);
    if (response.ok) timer = setTimeout(() => say(""), SHOWN_MS);
  } catch {
    say(NO_ANSWER, true);
  }
}

document.addEventListener("submit", async (event) => {
  if (!event.target.matches("form.action")) return;
  event.preventDefault();
  const { action, dataset } = event.target;
  if (pending.has(action) || (dataset.confirm && !confirm(dataset.confirm))) return;
  pending.add(action);
  await send(action);
  pending.delete(action);
  refresh();
});
toast.addEventListener("click", () => say(""));
document.addEventListener("keydown", (event) => event.key === "Escape" && say(""));
