// A server's page fetches itself again. `arrange` is report.js. The arms stay as they are once touched.
const SECONDS = 3;
let touched = false;
for (const kind of ["click", "input"]) {
  document.addEventListener(kind, (event) => (touched ||= Boolean(event.target.closest("#listing"))));
}

async function refresh() {
  const response = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(30_000) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").body;
  const listing = document.getElementById("listing");
  const parts = [...fresh.children].filter((part) => part.tagName !== "SCRIPT" && !(touched && part.id === "listing"));
  const old = [...document.body.children].filter((part) => !(touched && part === listing));
  document.body.prepend(...parts);
  for (const part of old) part.remove();
  if (!touched && document.getElementById("arms")) arrange();
}

async function follow() {
  try {
    if (!document.hidden) await refresh();
  } catch {
    document.getElementById("stale").hidden = false;
  }
  setTimeout(follow, 1000 * SECONDS);
}

if (document.getElementById("arms")) arrange();
setTimeout(follow, 1000 * SECONDS);
