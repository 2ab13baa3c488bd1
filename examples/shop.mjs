// A made-up shop that uses `linucb serve`, with nothing but Node 18 or later:
//
//   linucb serve --model live.avro --data loop/ --features young,mobile --reward-wait 3s --grace 2s
//   node examples/shop.mjs [ROUNDS] [URL...]
//
// Each round, 600 visitors are shown an offer and some click a moment later. It prints each round's click rate.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { caller } from "./client.mjs";

const [rounds = 4, ...urls] = process.argv.slice(2);
const servers = urls.length ? urls : ["http://127.0.0.1:8080"];
const call = caller(servers);
const VISITORS = 600;
// The chance of a click, which the server has to find out.
const APPEAL = {
  sneakers: ({ young }) => 0.05 + 0.6 * young,
  teapot: ({ young }) => 0.55 - 0.5 * young,
  charger: ({ mobile }) => 0.05 + 0.2 * mobile,
  umbrella: () => 0.05,
};

async function visit() {
  const visitor = { young: Math.round(Math.random()), mobile: Math.round(Math.random()) };
  const event_id = randomUUID();
  const { arm } = await call("/v1/decisions", { event_id, ...visitor, candidates: Object.keys(APPEAL) });
  if (Math.random() >= APPEAL[arm](visitor)) return 0;
  await sleep(100 + 400 * Math.random());
  await call("/v1/rewards", { event_id, arm, reward: 1, reward_id: randomUUID() });
  return 1;
}

const { events: before } = await call("/v1/model");
for (let round = 1; round <= rounds; round++) {
  const visits = Array.from({ length: VISITORS }, (_, place) => sleep(2 * place).then(visit));
  const clicks = (await Promise.all(visits)).reduce((sum, click) => sum + click);
  console.log(`round ${round}: click rate ${(clicks / VISITORS).toFixed(3)}`);
  // A real shop would not wait. This one lets each round be learned, so that the rounds differ clearly.
  for (const _ of servers) {
    while ((await call("/v1/model")).events < before + round * VISITORS) await sleep(250);
  }
}
