// Three conveniences: a link unfolds what it leads to, code has a Copy button, and a box filters the full tables.

// Open every fold around the target of a link, and return that target.
function unfold(hash) {
  const target = document.getElementById(decodeURIComponent(hash.slice(1)));
  target?.querySelector(":scope > details.essay")?.setAttribute("open", "");
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  return target;
}

function addCopyButton(code) {
  const button = Object.assign(document.createElement("button"), { className: "copy", textContent: "Copy" });
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(code); // where the clipboard is out of reach, Ctrl-C still works
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  });
  code.before(button);
}

// Write a text in one standard form, for searching.
// 1024×1024, 1024x1024 and (1024, 1024) are the same. So are 10,000 and 10000, and dim=0 and dim 0.
const normalised = (text) =>
  text
    .toLowerCase()
    .replace(/[([]\s*(\d+(?:\s*,\s*\d+)+)\s*[)\]]/g, (_, sizes) => sizes.split(/\s*,\s*/).join("x"))
    .replace(/(\d)\s*[×x]\s*(?=\d)/g, "$1x")
    .replace(/(\d),(?=\d{3})/g, "$1")
    .replace(/[\s,=]+/g, " ");

// Split a query into terms. A number stays with the word before it if that is a case's key in one of the rows' texts.
function searchTerms(query, texts) {
  const terms = [];
  for (const word of normalised(query).split(" ").filter(Boolean)) {
    const key = terms.at(-1);
    const isValue = /^-?[\d.]+$/.test(word) && /^[a-z_]+$/.test(key ?? "");
    const isKey = isValue && texts.some((text) => new RegExp(` ${key} -?\\d`).test(text));
    terms.push(isKey ? `${terms.pop()} ${word}` : word);
  }
  return terms;
}

// Return a pattern that finds the term. A number or a shape must match whole.
function termPattern(term) {
  const partOfNumber = /\dx\d/.test(term) ? "[\\d.x]" : "[\\d.]";
  let pattern = term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  if (/^\d/.test(term)) pattern = `(?<!${partOfNumber})${pattern}`;
  if (/\d$/.test(term)) pattern = `${pattern}(?!${partOfNumber})`;
  return new RegExp(pattern);
}

// Hide the rows that do not match the query, and the tables that are left with none.
function filter(query) {
  const labels = ["case", "variant", "status", "verdict"].map((label) => `[data-label=${label}]`).join();
  const rows = [...document.querySelectorAll("#all-results tbody tr")];
  const texts = rows.map((row) => {
    const cells = [...row.querySelectorAll(labels)].map((cell) => cell.textContent);
    return [row.closest("details").dataset.name, ...cells].map((text) => ` ${normalised(text)}`).join(" ;");
  });
  const patterns = searchTerms(query, texts).map(termPattern);
  const isSearching = patterns.length > 0;
  rows.forEach((row, place) => (row.hidden = !patterns.every((pattern) => pattern.test(texts[place]))));
  for (const part of document.querySelectorAll("#all-results :is(details.table, .results)")) {
    part.hidden = isSearching && !part.querySelector("tbody tr:not([hidden])");
    part.open = isSearching;
  }
  const total = rows.filter((row) => !row.hidden).length;
  const count = total === 1 ? "1 row" : `${total} rows`;
  document.querySelector("#all-results output").value = isSearching ? count : "";
}

addEventListener("DOMContentLoaded", () => {
  const box = document.querySelector("#all-results input");
  box?.parentElement.removeAttribute("hidden");
  box?.addEventListener("input", () => filter(box.value));
  document.querySelectorAll("pre.paste").forEach(addCopyButton);
  unfold(location.hash)?.scrollIntoView();
});
// The browser does the scrolling, after it has noted where Back should return to.
addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (link) unfold(link.hash);
});
