// A made-up shop whose banner, carousel and mail subject line are three loops of one server:
//
//   mkdir shop && cp examples/loops.toml shop/ && node examples/loops.mjs items > shop/items.jsonl
//   linucb serve --config shop/loops.toml
//   node examples/loops.mjs [ROUNDS] [URL]
//
// It prints each loop's rate of success in each round.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { caller } from "./client.mjs";

const [rounds = 4, url = "http://127.0.0.1:8080"] = process.argv.slice(2);
const server = caller([url]);
const VISITORS = 400;
const AT_ONCE = 50;
const KINDS = ["shoes", "kitchen", "garden", "books", "toys"];
const ITEMS = Array.from({ length: 2000 }, (_, n) => ({
  arm: `item-${n}`,
  kind: KINDS[n % KINDS.length],
  brand: `brand-${n % 7}`,
  stock: n % 11 ? "in" : "out",
}));
const BY_NAME = new Map(ITEMS.map((item) => [item.arm, item]));
// What each kind of visitor likes, which the server has to find out.
const TASTES = {
  student: { banner: "sale", kind: "shoes", subject: "Half price today" },
  parent: { banner: "delivery", kind: "toys", subject: "New this week" },
};

const happens = (chance) => Math.random() < chance;
const pick = (list) => list[Math.floor(Math.random() * list.length)];
const newVisitor = () => ({
  event_id: randomUUID(),
  segment: pick(Object.keys(TASTES)),
  device: pick(["phone", "laptop"]),
});

// Each placement serves some visitors, and says how many things they saw and how many they took up.
function oneOf(candidates, taste) {
  return async (call, visitors) => {
    const decisions = await call("decisions", visitors.map((visitor) => ({ ...visitor, candidates })));
    const taken = decisions.filter(({ arm, segment }) => happens(arm === TASTES[segment][taste] ? 0.6 : 0.05));
    await call("rewards", taken.map(({ event_id }) => ({ event_id, reward: 1, reward_id: "taken" })));
    return { seen: decisions.length, taken: taken.length };
  };
}

async function carousel(call, visitors) {
  const requests = visitors.map((visitor) => ({
    ...visitor,
    deferred: true, // it is far down the page, so it counts only once it is scrolled to
    exclude: [pick(ITEMS).arm], // which is already in the basket
    where: { stock: ["in"] },
    max_per: { brand: 1 },
    ...(happens(0.1) && { pin: { 0: "item-1" } }), // an advertiser's
  }));
  const pages = (await call("decisions", requests)).filter(() => happens(0.7));
  await call("impressions", pages.map(({ event_id }) => ({ event_id })));
  const clicks = pages.flatMap(({ event_id, segment, slots }) =>
    slots
      .filter(({ arm }) => happens(BY_NAME.get(arm).kind === TASTES[segment].kind ? 0.5 : 0.03))
      .map(({ arm }) => ({ event_id, arm, metric: "click", reward_id: `click-${arm}` })),
  );
  const purchases = clicks
    .filter(() => happens(0.1))
    .map((click) => ({ ...click, metric: "purchase", reward_id: `purchase-${click.arm}` }));
  await call("rewards", [...clicks, ...purchases]);
  return { seen: pages.flatMap(({ slots }) => slots).length, taken: clicks.length };
}

const PLACEMENTS = {
  banner: oneOf(["sale", "delivery", "app", "gifts"], "banner"),
  carousel,
  mail: oneOf(["Half price today", "New this week", "We miss you", "Your basket"], "subject"),
};

async function play(name, placement) {
  const call = (route, body) => server(`/v1/loops/${name}/${route}`, body);
  let { events } = await call("model");
  for (let round = 1; round <= rounds; round++) {
    const total = { seen: 0, taken: 0 };
    for (let served = 0; served < VISITORS; served += AT_ONCE) {
      const { seen, taken } = await placement(call, Array.from({ length: AT_ONCE }, newVisitor));
      total.seen += seen;
      total.taken += taken;
    }
    console.log(`${name}, round ${round}: rate ${(total.taken / total.seen).toFixed(3)}`);
    // A real shop would not wait. This one lets most of a round be learned, so that the rounds differ clearly.
    events += 0.8 * total.seen;
    while ((await call("model")).events < events) await sleep(250);
  }
}

if (rounds === "items") console.log(ITEMS.map((item) => JSON.stringify(item)).join("\n"));
else await Promise.all(Object.entries(PLACEMENTS).map(([name, placement]) => play(name, placement)));
