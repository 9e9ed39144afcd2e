// Adds sorting and filtering. The page is complete without them.
"use strict";

const label = (cell) => (cell.querySelector("summary") ?? cell).textContent;

function sortBy(table, header) {
  const numeric = header.classList.contains("number");
  const before = header.getAttribute("aria-sort");
  // A number column starts with its largest value, which is the one that people look for.
  const descending = before ? before === "ascending" : numeric;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const compare = numeric
    ? (a, b) => (a.dataset.value ?? -1) - (b.dataset.value ?? -1)
    : (a, b) => label(a).localeCompare(label(b));
  const column = header.cellIndex;
  const rows = [...table.tBodies[0].rows];
  rows.sort((a, b) => (descending ? -1 : 1) * compare(a.cells[column], b.cells[column]));
  table.tBodies[0].append(...rows);
}

function addSorting(table) {
  for (const header of table.tHead.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => sortBy(table, header));
  }
}

function addFilter() {
  const rows = [...document.querySelectorAll("tbody tr")];
  if (!rows.length) return;
  const texts = rows.map((row) => [...row.cells].map(label).join(" ").toLowerCase());
  const input = document.createElement("input");
  input.type = "search";
  input.placeholder = "Filter by op, route, phase or module";
  input.setAttribute("aria-label", "Filter the rows");
  const status = document.createElement("output");
  status.className = "muted";
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    rows.forEach((row, n) => (row.hidden = !words.every((word) => texts[n].includes(word))));
    const shown = rows.filter((row) => !row.hidden).length;
    status.value = words.length ? `${shown} of ${rows.length} rows` : "";
    for (const fold of document.querySelectorAll("main > details")) {
      fold.open = words.length > 0 && fold.querySelector("tbody tr:not([hidden])") !== null;
    }
  });
  const bar = document.createElement("div");
  bar.className = "filter";
  bar.append(input, status);
  document.querySelector("main > .scroll, main > details").before(bar);
}

document.querySelectorAll("table").forEach(addSorting);
addFilter();
