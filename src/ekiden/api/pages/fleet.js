// A card for each worker and stage.

const POOL_NAMES = { full: "Attention", window: "Sliding-window", state: "Recurrent-state" };
const BLOCK_STATES = ["held", "cached", "free"];

function drawWorkers({ workers, stages }) {
  byId("workers").replaceChildren(...workers.map(workerCard), ...stages.map(stageCard));
}

function stageCard(stage) {
  const state = stage.healthy
    ? make("small", "", `${count(stage.streams)} speaking`)
    : make("span", "error", "Restarting");
  const voices = Object.entries(stage.voices).map(([name, voice]) =>
    [name, `${voice.real_time_factor.toFixed(2)} real-time factor`]);
  const totals = table([
    ["Slots", `${count(stage.slots.held)} of ${count(stage.slots.total)} held`],
    ...voices,
    ["Spoken", stage.spoken_seconds && duration(stage.spoken_seconds)],
    ["Refused", stage.refused && count(stage.refused)],
    ["Restarts", stage.restarts && count(stage.restarts)],
  ]);
  const heading = make("div", "heading", make("h2", "", stage.id), state);
  return make("div", `card worker speech ${stage.healthy ? "" : "down"}`, heading, totals);
}

function workerCard(worker) {
  const { running, waiting } = worker.requests;
  const current = worker.role === "both" || worker.id.startsWith(worker.role) ? "" : `${worker.role}: `;
  const state = worker.healthy
    ? make("small", "", `${current}${count(running)} running, ${count(waiting)} waiting`)
    : make("span", "error", "Not connected");
  const name = make("h2", "", worker.id);
  if (worker.pid) name.title = `Process ${worker.pid}`;
  const card = make("div", `card worker ${worker.role}`, make("div", "heading", name, state));
  if (worker.healthy) card.append(...worker.pools.map(poolMeter), workerTotals(worker));
  else card.classList.add("down");
  return card;
}

function poolMeter({ kind, blocks, block_bytes }) {
  const parts = BLOCK_STATES.map((state) => {
    const part = make("i", state);
    part.style.width = percent(blocks[state] / blocks.total);
    return part;
  });
  const legend = BLOCK_STATES.map((state) => make("li", state, `${count(blocks[state])} ${state}`));
  return make("div", "pool",
    make("div", "heading",
      make("small", "", `${POOL_NAMES[kind] ?? kind} blocks`),
      make("small", "", size(blocks.total * block_bytes))),
    make("div", "meter", ...parts),
    make("ul", "legend", ...legend));
}

function workerTotals(worker) {
  const { computed, cached, loaded } = worker.prompt_tokens;
  const sources = Object.entries(loaded).map(([name, tokens]) => [`by\u00a0${name}`, tokens]);
  return table([
    ["Prompt tokens", listCounts({ computed, cached, ...Object.fromEntries(sources) })],
    ["Output tokens", listCounts({ written: worker.generated_tokens })],
    ["Hand-offs", listCounts(worker.handoffs)],
    ["Cache loaded", worker.loaded_bytes && size(worker.loaded_bytes)],
    ["Leases", listCounts({ live: worker.leases, ...worker.leases_ended })],
    ["Preemptions", worker.preemptions && count(worker.preemptions)],
    ["Quarantined", listCounts({ blocks: worker.quarantined_blocks })],
  ]);
}

function table(rows) {
  const filled = rows.filter(([, text]) => text);
  return make("dl", "", ...filled.flatMap(([name, text]) => [make("dt", "", name), make("dd", "", text)]));
}

function listCounts(counts) {
  return Object.entries(counts)
    .filter(([, number]) => number)
    .map(([name, number]) => `${count(number)}\u00a0${name.replaceAll("_", " ")}`)
    .join(", ");
}

function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return bytes >= 2 ** 20 ? `${count(bytes / 2 ** 20)} MiB` : `${count(bytes / 2 ** 10)} KiB`;
}
