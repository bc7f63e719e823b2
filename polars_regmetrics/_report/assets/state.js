// Keeps the page's state in the URL, and shows the blocks of the selected model and metric.
// Other scripts send "requeststate" to change the state, and receive "statechange".
const { views } = JSON.parse(document.getElementById("data").textContent);
const CONTROL_NAMES = ["model", "metric", "theme"];

function readState() {
  const state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const [metric, model] = views[0];
  if (!views.some((view) => view[0] === state.metric)) state.metric = metric;
  if (!views.some((view) => view[1] === state.model)) state.model = model;
  if (!["light", "dark"].includes(state.theme)) state.theme = "";
  return state;
}

function applyState() {
  const state = readState();
  const index = views.findIndex(
    ([metric, model]) => metric === state.metric && model === state.model,
  );
  for (const name of CONTROL_NAMES) document.getElementById(name).value = state[name];
  document.documentElement.dataset.theme = state.theme;
  // A table stays expanded when that of another view takes its position.
  const listTables = (section) => [...section.querySelectorAll("details:not([hidden])")];
  const sections = [...document.querySelectorAll("section")];
  const wasOpen = sections.map((section) => listTables(section).map(({ open }) => open));
  for (const block of document.querySelectorAll("[data-views]")) {
    block.hidden = !block.dataset.views.split(" ").includes(String(index));
  }
  sections.forEach((section, position) => {
    for (const [i, table] of listTables(section).entries()) table.open = wasOpen[position][i];
  });
  for (const label of document.querySelectorAll(".selected-model")) label.textContent = state.model;
  document.dispatchEvent(new CustomEvent("statechange", { detail: state }));
  for (const row of document.querySelectorAll("[data-model]")) {
    row.ariaCurrent = row.dataset.model === state.model ? "true" : null;
  }
}

function updateState(changes, { replacesEntry = false } = {}) {
  const entries = Object.entries({ ...readState(), ...changes }).filter(([, value]) => value);
  // In a notebook's frame, a relative URL would resolve against the notebook's.
  const url = new URL(location.href);
  url.hash = new URLSearchParams(entries);
  if (url.href !== location.href)
    history[replacesEntry ? "replaceState" : "pushState"](null, "", url);
  applyState();
}

function followLink(event) {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  // The fragment holds the state, so a link must not replace it.
  event.preventDefault();
  if (link.dataset.group) return;
  // Each entry keeps its scroll position, so Back returns from the link.
  const { segment } = link.dataset;
  updateState({ section: link.hash.slice(1), ...(segment && { segment }) });
  const target = document.querySelector(link.dataset.segment ? "#segment-detail" : link.hash);
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

for (const name of CONTROL_NAMES) {
  const control = document.getElementById(name);
  control.addEventListener("change", () => updateState({ [name]: control.value }));
}
document.addEventListener("requeststate", ({ detail }) => updateState(detail.changes, detail));
document.addEventListener("click", followLink);
addEventListener("popstate", applyState);
addEventListener("pageshow", ({ persisted }) => persisted && applyState());
applyState();
