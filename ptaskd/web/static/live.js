// Keeps a page current: it fetches the page again, and changes only the nodes of <main> that differ.
//
// So focus, scroll positions and typed text stay. An element with an id keeps its identity when its neighbours come
// and go, and one with data-static is left alone. Each update ends with the event "ptaskd:updated" on the document.

const TIMEOUT_MS = 20000;
const REST_PER_WORK = 4; // a slow page is asked for less often, and takes a fifth of the server's time at most
const AIMING_MS = 1000; // rows stand still while the pointer moves over them, so that a click hits the one meant
const GONE = "The dashboard's server does not answer. What you see may be out of date.";
const RESTARTED = "The dashboard was started again. Open the new URL that 'ptaskd web' printed.";

const main = document.querySelector("main");
const toggle = document.getElementById("live");
const banner = document.getElementById("connection");
let timer;
let latest = 0;
let aimingUntil = 0;

export const isLive = () => toggle.getAttribute("aria-pressed") === "true";

export async function refresh() {
  clearTimeout(timer);
  const number = ++latest;
  const began = performance.now();
  const answer = await fetchPage();
  if (number !== latest) return;
  showProblem(answer.problem);
  if (answer.page) show(answer.page);
  schedule(REST_PER_WORK * (performance.now() - began));
}

async function fetchPage() {
  try {
    const options = { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(location.href, options);
    if (response.status === 403) return { problem: RESTARTED };
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const status = page.querySelector("main")?.dataset.status;
    if (!status) return { problem: GONE };
    if (status === main.dataset.status) return { page };
    if (response.ok) location.reload(); // an error page lacks the styles and scripts of the real one
    return response.ok ? {} : { problem: describeError(page) };
  } catch {
    return { problem: GONE };
  }
}

function describeError(page) {
  return `${page.querySelector("h1").textContent}: ${page.getElementById("problem").textContent}`;
}

function showProblem(problem = "") {
  if (banner.textContent !== problem) banner.textContent = problem;
  banner.hidden = !problem;
  toggle.classList.toggle("failing", Boolean(problem));
}

function show(page) {
  const focused = document.activeElement;
  document.title = page.title;
  update(main, page.querySelector("main"));
  if (focused !== document.activeElement) (focused.isConnected ? focused : main).focus({ preventScroll: true });
  document.dispatchEvent(new Event("ptaskd:updated"));
}

function schedule(atLeast = 0) {
  clearTimeout(timer);
  const interval = 1000 * Number(main.dataset.refresh);
  if (interval) timer = setTimeout(tick, Math.max(interval, Math.min(atLeast, TIMEOUT_MS)));
}

function tick() {
  if (performance.now() < aimingUntil) schedule();
  else if (isLive() && !document.hidden) refresh();
}

function update(node, wanted) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== wanted.data && !isSelected(node)) node.data = wanted.data;
  } else if (!isLeftAlone(node, wanted) && !node.isEqualNode(wanted)) {
    updateAttributes(node, wanted);
    updateChildren(node, wanted);
  }
}

function isLeftAlone(node, wanted) {
  if (node.matches("input, select, textarea") && node === document.activeElement) return true;
  return node.hasAttribute("data-static") && wanted.hasAttribute("data-static");
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function updateAttributes(node, wanted) {
  const belongsToUser = (name) => name === "open" && node.matches("details");
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && !belongsToUser(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value && !belongsToUser(name)) node.setAttribute(name, value);
  }
}

// Pair each wanted child with an old one of the same tag and id. Old ones that stay in order are never moved.
function updateChildren(parent, wantedParent) {
  const key = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
  const old = Map.groupBy([...parent.childNodes].reverse(), key);
  const pairs = [...wantedParent.childNodes].map((wanted) => [old.get(key(wanted))?.pop(), wanted]);
  for (const unpaired of old.values()) unpaired.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const [node, wanted] of pairs) {
    if (node?.nodeType === Node.ELEMENT_NODE) {
      while (next !== node && next.nodeType !== Node.ELEMENT_NODE) next = moveToEnd(next);
    }
    if (node && node === next) next = next.nextSibling;
    else parent.insertBefore(node ?? wanted, next);
    if (node) update(node, wanted);
  }
}

// Text gives way, since moving an element would reset its focus and scroll position. Returns what followed it.
function moveToEnd(text) {
  const following = text.nextSibling;
  text.parentNode.append(text);
  return following;
}

toggle.addEventListener("click", () => {
  toggle.setAttribute("aria-pressed", String(!isLive()));
  tick();
});
main.addEventListener("pointermove", (event) => {
  if (event.target.closest("tbody")) aimingUntil = performance.now() + AIMING_MS;
});
document.addEventListener("visibilitychange", () => Number(main.dataset.refresh) && tick());
schedule();
