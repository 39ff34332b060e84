for (const button of document.querySelectorAll("#layers th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement;
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.ariaSort = sign > 0 ? "ascending" : "descending";

    const order = (rowA, rowB) => {
      const [a, b] = [rowA, rowB].map((row) => row.cells[heading.cellIndex]);
      if (a.dataset.key === undefined) return sign * a.textContent.localeCompare(b.textContent);
      // Rows without a figure go last, in either direction.
      return !a.dataset.key - !b.dataset.key || sign * (a.dataset.key - b.dataset.key);
    };
    const body = heading.closest("table").tBodies[0];
    body.append(...[...body.rows].sort(order));
  });
}
