// The page reads without this. It adds the filter, and opens the result that a link names.
const form = document.getElementById("filter");
const results = [...document.querySelectorAll("[data-verdicts]")];

function filter() {
  const words = form.elements.words.value.toLowerCase().split(/\s+/);
  const verdict = form.elements.verdict.value;
  for (const result of results) {
    const claim = result.closest(".claim")?.querySelector(".statement").textContent ?? "";
    const said = `${claim} ${result.dataset.words}`.toLowerCase();
    const verdicts = result.dataset.verdicts.split(",");
    result.hidden = !(words.every((word) => said.includes(word)) && (!verdict || verdicts.includes(verdict)));
  }
  const shown = results.filter((result) => !result.hidden).length;
  for (const group of document.querySelectorAll(".claim, section.results")) {
    group.hidden = shown < results.length && !group.querySelector("[data-verdicts]:not([hidden])");
  }
  form.elements.count.value = `${shown} of ${results.length} results`;
}

function open(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    form.reset();
    filter();
  }
  const result = target.closest("details");
  if (result) {
    result.open = true;
    result.querySelector("summary").focus();
  }
  (result ?? target).scrollIntoView();
}

form.hidden = false;
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
// A click on the link that is already in the address changes no hash.
document.addEventListener("click", (event) => open(event.target.closest("a[href^='#']")?.hash ?? ""));
addEventListener("hashchange", () => open(location.hash));
filter();
open(location.hash);
