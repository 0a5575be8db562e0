// The table of layers, which the page brings along as HTML.

function arrangeTable(table, shownNames, sorting) {
  const rows = [...table.tBodies[0].rows];
  for (const row of rows) row.hidden = !shownNames.has(row.dataset.name);
  if (!sorting) return;
  const headings = [...table.tHead.rows[0].cells];
  const { column, descending } = sorting;
  headings.forEach((heading, at) => {
    heading.ariaSort = at === column ? (descending ? "descending" : "ascending") : null;
  });
  const textOf = (row) => row.cells[column].textContent;
  // NaN and inf sort as the largest values.
  const numberOf = (row) => (Number.isNaN(Number(textOf(row))) ? Number.MAX_VALUE : Number(textOf(row)));
  const compare = headings[column].classList.contains("number")
    ? (a, b) => numberOf(a) - numberOf(b)
    : (a, b) => textOf(a).localeCompare(textOf(b), "en", { numeric: true });
  const emptyLast = (a, b) => (textOf(a) === "") - (textOf(b) === "");
  table.tBodies[0].append(...rows.sort((a, b) => emptyLast(a, b) || (descending ? compare(b, a) : compare(a, b))));
}
