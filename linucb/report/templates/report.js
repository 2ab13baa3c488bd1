// Finding, sorting and paging the arms. Without this script the page lists them all.
const PAGE = 50;
const [list, finder, search, shown, more] = ["arms", "finder", "search", "shown", "more"].map((id) =>
  document.getElementById(id),
);
const arms = [...list.children].map((element) => ({
  element,
  name: element.querySelector("bdi").textContent,
  count: Number(element.dataset.count),
  weight: Number(element.dataset.weight),
  reward: Number(element.dataset.reward) || 0,
}));
const byName = new Intl.Collator(undefined, { numeric: true });
let limit = PAGE;

function show() {
  const wanted = search.value.trim().toLowerCase();
  let found = 0;
  for (const arm of arms) {
    arm.element.hidden = !arm.name.toLowerCase().includes(wanted) || ++found > limit;
  }
  const count = (number) => number.toLocaleString("en");
  shown.textContent = found ? `${count(Math.min(found, limit))} of ${count(found)} shown` : "No arm has that name";
  more.hidden = found <= limit;
}

function sort(button) {
  const key = button.dataset.by;
  const ascending = button.dataset.order ? button.dataset.order === "descending" : key === "name";
  const compare = (a, b) => (key === "name" ? byName.compare(a.name, b.name) : a[key] - b[key]);
  arms.sort((a, b) => (ascending ? compare(a, b) : compare(b, a)));
  delete document.querySelector("[data-order]").dataset.order;
  button.dataset.order = ascending ? "ascending" : "descending";
  list.append(...arms.map((arm) => arm.element));
  show();
}

for (const button of document.querySelectorAll("[data-by]")) button.addEventListener("click", () => sort(button));
search.addEventListener("input", () => {
  limit = PAGE;
  show();
});
more.addEventListener("click", () => {
  limit += 4 * PAGE;
  show();
});
finder.hidden = arms.length <= 10;
show();
