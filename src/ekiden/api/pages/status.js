// Asks for the figures once a second while the tab is in view, and for the key when it is refused.

const POLL_MS = 1000, PATIENCE_MS = 5000;

function showState(text, tone) {
  byId("state").className = tone;
  if (byId("state").textContent !== text) byId("state").textContent = text;
}

function draw(status, activity) {
  const all = status.workers.length, up = status.workers.filter((worker) => worker.healthy).length;
  const state = up === all ? `${all} worker${all > 1 ? "s" : ""} up` : `${all - up} of ${all} down`;
  const silent = status.stages.some((stage) => !stage.healthy);
  showState(silent ? `${state}, speech down` : state, up === all && !silent ? "good" : "bad");
  byId("model").textContent = status.model;
  chat.hasTemplate = activity.chat;
  drawPlots(activity);
  drawWorkers(status);
  drawRequests(activity);
  Object.assign(document.querySelector("main"), { hidden: false, className: "" });
}

function lock() {
  document.querySelector("main").hidden = true;
  byId("model").textContent = "";
  showState("Locked", "");
  askForKey(() => poll(true));
}

async function poll(first = false) {
  if (first || !document.hidden) {
    const get = async (path) => (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    try {
      draw(...(await Promise.all([get("status"), get("activity")])));
    } catch (error) {
      if (error.status === 401) return lock();
      document.querySelector("main").className = "stale";
      showState(error instanceof Refused ? error.message : "No answer from the server", "bad");
    }
  }
  setTimeout(poll, POLL_MS);
}

poll(true);
