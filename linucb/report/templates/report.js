// Finding, sorting and paging the arms. Without this script the page lists them all.
const PAGE = 50;
const part = (id) => document.getElementById(id);
const nameOf = (arm) => arm.querySelector("bdi").textContent;
const byName = new Intl.Collator(undefined, { numeric: true });
let limit = PAGE;

function show() {
  if (!part("arms")) return;
  const arms = [...part("arms").children];
  const wanted = part("search").value.trim().toLowerCase();
  let found = 0;
  for (const arm of arms) arm.hidden = !nameOf(arm).toLowerCase().includes(wanted) || ++found > limit;
  const count = (number) => number.toLocaleString("en");
  part("shown").textContent = found ? `${count(Math.min(found, limit))} of ${count(found)} shown` : "No arm has that name";
  part("more").hidden = found <= limit;
  part("finder").hidden = arms.length <= 10;
}

function sort() {
  const { by, order } = document.querySelector("[data-order]").dataset;
  const number = (arm) => Number(arm.dataset[by]) || 0;
  const compare = (a, b) => (by === "name" ? byName.compare(nameOf(a), nameOf(b)) : number(a) - number(b));
  const arms = [...part("arms").children].sort((a, b) => (order === "ascending" ? compare(a, b) : compare(b, a)));
  part("arms").append(...arms);
}

document.addEventListener("click", ({ target }) => {
  const { by, order } = target.dataset;
  if (by) {
    const ascending = order ? order === "descending" : by === "name";
    delete document.querySelector("[data-order]").dataset.order;
    target.dataset.order = ascending ? "ascending" : "descending";
    sort();
  }
  if (target.id === "more") limit += 4 * PAGE;
  show();
});
document.addEventListener("input", () => {
  limit = PAGE;
  show();
});
show();
