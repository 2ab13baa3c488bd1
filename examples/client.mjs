// Calls `linucb serve`, with nothing but Node 18 or later.
import { setTimeout as sleep } from "node:timers/promises";

const key = process.env.LINUCB_API_KEY;

// Gives a function that posts a body to a path, or gets the path, from each of the servers in turn.
export function caller(servers) {
  let turn = 0;
  return async (path, body) => {
    // Every record has an id, so it is safe to send again.
    for (let attempt = 1; ; attempt++) {
      const response = await fetch(servers[turn++ % servers.length] + path, {
        method: body ? "POST" : "GET",
        headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
        body: JSON.stringify(body),
      }).catch((error) => ({ status: 503, text: () => String(error.cause ?? error) }));
      if (response.status < 300) return response.json();
      if (response.status !== 503 || attempt === 60) throw new Error(`${path}: ${await response.text()}`);
      await sleep(1000);
    }
  };
}
