// A timeline for each recent request, with a lane for each worker that it was on.

const STAGES = {
  queue: "Queue",
  prefill: "Prefill",
  wait: "Waiting for prefill",
  transfer: "Transfer",
  decode: "Decode",
};

const ROUTES = {
  handed_off: ["Handed off", "A prefill worker computed the prompt, and the decode worker pulled its cache."],
  short_prompt: ["Short prompt", "The prompt is too short for a hand-off to pay, so the decode worker computed it."],
  cached: ["Cached", "The decode worker had so much of the prompt cached that it computed the rest."],
  sooner_here: ["Sooner here", "The decode worker was predicted to compute the prompt sooner than a hand-off could deliver it."],
  copied: ["Prefix copied", "A cached prefix was copied from another worker, and the rest computed."],
  from_store: ["From a store", "The prompt's cache was loaded from a --kv-store."],
  recomputed: ["Recomputed", "The hand-off failed or its ticket was of no use, so the decode worker computed the prompt."],
  no_prefiller: ["No prefill worker", "No matching prefill worker was available, so the decode worker computed the prompt."],
  no_decoder: ["No decode worker", "No decode worker was available, so a prefill worker served the whole request."],
  quarantine: ["Quarantine full", "Failed transfers hold too many blocks, so the decode worker started no other."],
  isolated: ["Isolated", "Two workers were lost under this request, so it was kept to one."],
  scored: ["Scored prompt", "A prompt's log probabilities exist only where it is computed."],
  exported: ["Exported", "An outside router asked for the prompt's cache."],
  unsplit: ["Not split", "This deployment does not split prefill from decode."],
};

const rows = new Map(); // by id. A row is kept and refilled, so that it stays open and in focus.

function drawRequests({ requests, in_progress }) {
  byId("in-progress").textContent = `${count(in_progress)} in progress`;
  byId("no-requests").hidden = requests.length > 0;
  const list = byId("requests"), listed = new Set(requests.map((request) => request.id));
  for (const [id, row] of rows) {
    if (!listed.has(id)) {
      row.remove();
      rows.delete(id);
    }
  }
  requests.forEach((request, place) => {
    if (!rows.has(request.id)) {
      rows.set(request.id, make("details", "request", make("summary"), make("div", "story")));
      list.insertBefore(rows.get(request.id), list.children[place] ?? null);
    }
    fillRow(rows.get(request.id), request);
  });
}

function fillRow(row, request) {
  const age = `${duration(request.age_seconds)} ago`.replace(/.* ms ago/, "just now").replace(/\.\d+/, "");
  if (row.dataset.outcome) {
    row.querySelector(".age").textContent = age;
    return;
  }
  row.dataset.id = request.id;
  row.dataset.outcome = request.outcome ?? "";
  const [route, reason] = ROUTES[request.route] ?? [undecided(request), ""];
  const lost = request.failed_over_from.join(", ");
  const troubles = [
    lost && "failed over",
    request.preempted && "preempted",
    request.outcome !== "served" && request.outcome,
  ].filter(Boolean);
  const first = request.first_token_seconds;
  row.firstChild.replaceChildren(
    make("div", "",
      make("span", "route", route),
      troubles.length > 0 && make("small", "error", troubles.join(", ")),
      make("small", "age", request.outcome ? age : "in progress")),
    make("div", "",
      `${count(request.prompt_tokens)} in, ${count(request.output_tokens)} out`,
      make("small", "", request.cached_tokens > 0 && `${count(request.cached_tokens)} cached`)),
    make("div", "lanes", ...request.visits.map((visit) => lane(visit, request.seconds))),
    make("div", "times",
      duration(request.seconds),
      make("small", "", first !== null && `first token ${duration(first)}`)));
  row.lastChild.replaceChildren(
    make("p", "", reason, lost && ` It lost ${lost}, and was failed over.`,
      request.moves > 0 && " It was moved to another worker while it ran, with its cache."),
    ...request.visits.map(stageTotals),
    make("p", "soft", `Id ${request.id}`));
}

// A route is known once the decode worker starts to compute.
function undecided({ outcome, visits }) {
  if (outcome) return "Ended early";
  if (visits.length === 0) return "No worker";
  const stages = visits.map(({ spans }) => spans.at(-1)?.[0]);
  if (stages.includes("wait")) return "Handing off";
  return stages.includes("transfer") ? "Loading" : "Queued";
}

function lane({ worker, spans }, seconds) {
  const bars = spans.map(([stage, start, end]) => {
    const bar = make("i", stage);
    bar.style.left = percent(start / seconds);
    bar.style.width = percent((end - start) / seconds);
    bar.title = `${STAGES[stage] ?? "Several stages"}: ${duration(end - start)}`;
    return bar;
  });
  return make("div", "lane", make("small", "", worker), make("div", "track", ...bars));
}

function stageTotals({ worker, spans }) {
  const totals = new Map();
  for (const [stage, start, end] of spans) totals.set(stage, (totals.get(stage) ?? 0) + end - start);
  const parts = [...totals].map(
    ([stage, seconds]) => `${(STAGES[stage] ?? "several stages").toLowerCase()} ${duration(seconds)}`);
  return make("p", "", make("b", "", worker), `: ${parts.join(", ")}`);
}

byId("stages").append(...Object.entries(STAGES).map(([stage, name]) => make("li", stage, name)));
