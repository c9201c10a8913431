// Follows a task's output while it is scrolled to its end, and holds it still while someone reads further up.
//
// The server sends only the last part of a stream, so the text shifts as it grows. A window that has data-static is
// left alone by updates. The server always sends that attribute, and this script takes it off a window that follows.

const NEAR_END_PX = 24;
const held = new WeakSet();

function mark(view) {
  view.toggleAttribute("data-static", held.has(view));
}

function follow() {
  for (const view of document.querySelectorAll(".output .window")) {
    const text = view.querySelector("pre");
    if (text && !held.has(view) && !view.hasAttribute("data-at-start")) text.scrollTop = text.scrollHeight;
    mark(view);
  }
}

function onScroll({ target: text }) {
  const view = text.closest?.(".output .window");
  if (!view) return;
  if (text.scrollHeight - text.scrollTop - text.clientHeight < NEAR_END_PX) held.delete(view);
  else held.add(view);
  mark(view);
}

document.addEventListener("scroll", onScroll, { capture: true });
document.addEventListener("ptaskd:updated", follow);
follow();
