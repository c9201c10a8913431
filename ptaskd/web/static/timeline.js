// Tab stops once in each row. From there, the arrow keys move along the row and to the rows above and below.

const left = (bar) => bar.getBoundingClientRect().left;
const barsOf = (row) => [...row.querySelectorAll("a.bar")].sort((one, other) => left(one) - left(other));

function along(bar, step) {
  const bars = barsOf(bar.closest(".worker"));
  return bars[bars.indexOf(bar) + step];
}

function across(bar, step) {
  const rows = [...document.querySelectorAll(".worker:has(a.bar)")];
  const row = rows[rows.indexOf(bar.closest(".worker")) + step];
  const distance = (other) => Math.abs(left(other) - left(bar));
  return row && barsOf(row).reduce((best, other) => (distance(other) < distance(best) ? other : best));
}

const MOVES = {
  ArrowLeft: (bar) => along(bar, -1),
  ArrowRight: (bar) => along(bar, 1),
  ArrowUp: (bar) => across(bar, -1),
  ArrowDown: (bar) => across(bar, 1),
};

document.addEventListener("keydown", (event) => {
  const move = MOVES[event.key];
  if (move && event.target.matches("a.bar") && !event.altKey && !event.metaKey) {
    event.preventDefault();
    move(event.target)?.focus();
  }
});
