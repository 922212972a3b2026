// Two conveniences: a link unfolds what it leads to, and a box filters the full tables.

function unfold(hash) {
  const target = document.getElementById(decodeURIComponent(hash.slice(1)));
  if (!target) return;
  target.querySelector(":scope > details.essay")?.setAttribute("open", "");
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target.scrollIntoView();
}

// 1024×1024 and 1024x1024 are the same, and so are 10,000 and 10000.
const plain = (text) => text.toLowerCase().replaceAll("×", "x").replace(/(\d),(?=\d{3})/g, "$1");

function filter(query) {
  const words = plain(query).split(/[\s,]+/).filter(Boolean);
  let total = 0;
  for (const fold of document.querySelectorAll("#all-results details.table")) {
    let found = 0;
    for (const row of fold.querySelectorAll("tbody tr")) {
      const text = plain([fold.dataset.name, ...[...row.cells].map((cell) => cell.textContent)].join(" "));
      row.hidden = !words.every((word) => text.includes(word));
      found += !row.hidden;
    }
    fold.hidden = !found;
    fold.open = words.length > 0;
    total += found;
  }
  for (const study of document.querySelectorAll("#all-results .results")) {
    study.hidden = words.length > 0 && !study.querySelector("details.table[open]:not([hidden])");
  }
  document.querySelector("#all-results output").value = words.length ? `${total} ${total === 1 ? "row" : "rows"}` : "";
}

addEventListener("DOMContentLoaded", () => {
  const box = document.querySelector("#all-results input");
  box?.parentElement.removeAttribute("hidden");
  box?.addEventListener("input", () => filter(box.value));
  unfold(location.hash);
});
addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (link) unfold(link.hash);
});
