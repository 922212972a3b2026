// Three conveniences: a link unfolds what it leads to, code has a Copy button, and a box filters the full tables.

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

// 1024×1024, 1024x1024 and (1024, 1024) are the same. So are 10,000 and 10000, and dim=0 and dim 0.
const plain = (text) =>
  text
    .toLowerCase()
    .replace(/[([]\s*(\d+(?:\s*,\s*\d+)+)\s*[)\]]/g, (_, sizes) => sizes.split(/\s*,\s*/).join("x"))
    .replace(/(\d)\s*[×x]\s*(?=\d)/g, "$1x")
    .replace(/(\d),(?=\d{3})/g, "$1")
    .replace(/[\s,=]+/g, " ");

// A number or a shape must match whole, and a number stays with the word before it if that is a case's key.
function patterns(query, texts) {
  const terms = [];
  for (const word of plain(query).split(" ").filter(Boolean)) {
    const key = terms.at(-1);
    const isValue = /^-?[\d.]+$/.test(word) && /^[a-z_]+$/.test(key ?? "");
    const isKey = isValue && texts.some((text) => new RegExp(` ${key} -?\\d`).test(text));
    terms.push(isKey ? `${terms.pop()} ${word}` : word);
  }
  return terms.map((term) => {
    const edge = /\dx\d/.test(term) ? "[\\d.x]" : "[\\d.]";
    const escaped = term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    return new RegExp((/^\d/.test(term) ? `(?<!${edge})` : "") + escaped + (/\d$/.test(term) ? `(?!${edge})` : ""));
  });
}

function filter(query) {
  const labels = ["case", "variant", "status", "verdict"].map((label) => `[data-label=${label}]`).join();
  const rows = [...document.querySelectorAll("#all-results tbody tr")];
  const texts = rows.map((row) => {
    const cells = [...row.querySelectorAll(labels)].map((cell) => cell.textContent);
    return [row.closest("details").dataset.name, ...cells].map((text) => ` ${plain(text)}`).join(" ;");
  });
  const wanted = patterns(query, texts);
  rows.forEach((row, place) => (row.hidden = !wanted.every((pattern) => pattern.test(texts[place]))));
  for (const part of document.querySelectorAll("#all-results :is(details.table, .results)")) {
    part.hidden = wanted.length > 0 && !part.querySelector("tbody tr:not([hidden])");
    part.open = wanted.length > 0;
  }
  const total = rows.filter((row) => !row.hidden).length;
  document.querySelector("#all-results output").value = wanted.length ? `${total} ${total === 1 ? "row" : "rows"}` : "";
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
