"use strict";

// Numbers start with the largest, and text with A. A missing number goes last either way.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const numeric = heading.classList.contains("number");
  const present = heading.getAttribute("aria-sort");
  const descending = present ? present === "ascending" : numeric;
  const sign = descending ? -1 : 1;
  const text = new Intl.Collator("en", { numeric: true });
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (!numeric) return sign * text.compare(a.textContent, b.textContent);
    const [x, y] = [a, b].map((cell) => Number(cell.dataset.number));
    return Number.isNaN(x) - Number.isNaN(y) || sign * (x - y) || 0;
  });
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  body.append(...rows);
}

function filter(input) {
  const wanted = input.value.toLowerCase();
  for (const row of input.closest(".table").querySelector("tbody").rows) {
    row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
  }
}

// The middle of the view stays where it is.
function zoom(input) {
  const view = input.closest(".timeline").querySelector(".scroll");
  const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
  view.firstElementChild.style.width = `${100 * input.value}%`;
  view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
}

function showTip(event) {
  const tip = document.getElementById("tip");
  const owner = event.target.closest("[data-tip]");
  tip.hidden = !owner;
  if (!owner) return;
  tip.textContent = owner.dataset.tip;
  const right = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const fitsBelow = event.clientY + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, right), 8)}px`;
  tip.style.top = `${event.clientY + (fitsBelow ? 16 : -8 - tip.offsetHeight)}px`;
}

function on(type, selector, act) {
  for (const element of document.querySelectorAll(selector)) {
    element.addEventListener(type, () => act(element));
  }
}

on("click", "th", sortBy);
on("input", ".table input", filter);
on("input", ".timeline input", zoom);
document.body.addEventListener("pointermove", showTip);
document.body.addEventListener("pointerdown", showTip);
addEventListener("scroll", () => (document.getElementById("tip").hidden = true), true);
