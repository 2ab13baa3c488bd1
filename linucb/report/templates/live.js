// A server's page fetches itself again, and changes only what differs, so that the reader keeps their place.
const SECONDS = 3;
const READERS_OWN = new Set(["open", "hidden", "data-order"]);
let answered = new Date();

function byKey(parent) {
  const counts = {};
  const key = (node) => node.id || node.dataset?.key || `${node.nodeName} ${(counts[node.nodeName] = (counts[node.nodeName] ?? 0) + 1)}`;
  return new Map([...parent.childNodes].map((node) => [key(node), node]));
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh) || old.nodeName === "SCRIPT") return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (READERS_OWN.has(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const [before, after] = [byKey(old), byKey(fresh)];
  for (const [key, node] of before) if (!after.has(key)) node.remove();
  let next = old.firstChild;
  for (const [key, node] of after) {
    const kept = before.get(key);
    if (kept) patch(kept, node);
    if (kept === next) next = next.nextSibling;
    // Moving an element takes its focus away, and the order of the arms is the reader's.
    else if (!kept || (old.id !== "arms" && !kept.contains(document.activeElement))) old.insertBefore(kept ?? node, next);
  }
}

function finish() {
  if (part("origin")) part("origin").textContent = location.origin;
  const listing = part("listing");
  if (listing && listing.getBoundingClientRect().top > innerHeight && !listing.contains(document.activeElement)) sort();
  show();
}

async function refresh() {
  const response = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(30_000) });
  if (response.status === 401) return "The server refuses this key; reload the page and log in again.";
  if (!response.ok) return `The server answers with status ${response.status}.`;
  patch(document.body, new DOMParser().parseFromString(await response.text(), "text/html").body);
  finish();
  answered = new Date();
}

async function follow() {
  if (!document.hidden) {
    const problem = await refresh().catch(() => "The server does not answer.");
    part("stale").textContent = problem ? `Out of date: these numbers are from ${answered.toLocaleTimeString()}. ${problem}` : "";
    part("stale").hidden = !problem;
  }
  setTimeout(follow, 1000 * SECONDS);
}

finish();
setTimeout(follow, 1000 * SECONDS);
