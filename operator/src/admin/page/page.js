// Text from the cluster enters the document only through `element`, as text nodes.

const COLOURS = ["#2a7fc9", "#e69f00", "#12a37f", "#cc6699", "#7a5fd0", "#d55e00", "#56c4e9", "#8a9a2b"];
const SHOWN_OBJECTS = 8;
const $ = (id) => document.getElementById(id);
const colours = new Map();
let token = "";
let before = null;
let found = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const span = (className, text) => element("span", { className }, text);
const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, ...[cell].flat())));

// Leaves alone what has not changed, so that a click or a selection survives a refresh.
function fill(id, children) {
  const [old, next] = [[...$(id).children], children];
  next.forEach((child, at) => (!old[at] ? $(id).append(child) : old[at].isEqualNode(child) || old[at].replaceWith(child)));
  old.slice(next.length).forEach((child) => child.remove());
}

async function get(path, parameters) {
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, { headers, signal: AbortSignal.timeout(50000) });
  if ([401, 403].includes(response.status)) $("login").hidden = location.protocol !== "https:";
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// A replica keeps its colour for as long as the page is open.
function colour(identity) {
  const next = colours.size;
  if (!colours.has(identity)) colours.set(identity, COLOURS[next] ?? `hsl(${next * 137.5} 55% 50%)`);
  return colours.get(identity);
}

function wedge(index, count) {
  const point = (radius, step) => {
    const angle = (2 * Math.PI * (index + step)) / count;
    return `${radius * Math.sin(angle)} ${-radius * Math.cos(angle)}`;
  };
  const [path, title] = ["path", "title"].map((tag) => document.createElementNS($("partitions").namespaceURI, tag));
  path.setAttribute("d", `M${point(72, 0.08)}L${point(105, 0.08)}L${point(105, 0.92)}L${point(72, 0.92)}Z`);
  path.append(title);
  return path;
}

function drawRing(ring) {
  const wedges = $("partitions").children;
  while (wedges.length < ring.partitions) $("partitions").append(wedge(wedges.length, ring.partitions));
  const owners = new Map(ring.members.flatMap((it) => it.partitions.map((partition) => [partition, it.identity])));
  const moves = new Map();
  [...wedges].forEach((path, partition) => {
    const [from, to] = [path.dataset.owner, owners.get(partition) ?? ""];
    if (from === to) return;
    path.dataset.owner = to;
    path.style.fill = to && colour(to);
    path.firstChild.textContent = `Partition ${partition}: ${to || "no owner"}`;
    if (from === undefined) return;
    moves.set(to, (moves.get(to) ?? 0) + 1);
    path.classList.add("moved");
    setTimeout(() => path.classList.remove("moved"), 3000);
  });
  for (const [to, count] of moves) {
    const what = to ? `${to} took ${count}` : `${count} lost their owner`;
    $("moves").prepend(element("li", {}, `${new Date().toLocaleTimeString()} · ${what}`));
  }
  [...$("moves").children].slice(8).forEach((old) => old.remove());
  $("owned").textContent = `${owners.size}/${ring.partitions}`;
}

function state(member) {
  if (member.drained) return member.active ? "drained, but needed" : "drained";
  if (member.load?.waitingForKcm) return "waiting for kube-controller-manager";
  return member.active ? "active" : member.ready ? "standing by" : "syncing";
}

async function showRing() {
  const [{ ring, unreachable }, now] = [await get("ring"), performance.now()];
  const rates = ring.members.map(({ incarnation, load }) => {
    const last = before?.members.find((it) => it.incarnation === incarnation)?.load;
    return load && last ? (1000 * (load.reconciles - last.reconciles)) / (now - before.at) : 0;
  });
  before = { members: ring.members, at: now };
  fill("members", ring.members.map((member, at) => {
    const [swatch, { load }] = [span("swatch", ""), member];
    swatch.style.background = colour(member.identity);
    const name = [swatch, element("span", { title: member.address }, member.identity)];
    if (!load) {
      const title = unreachable.find((it) => it.identity === member.identity)?.reason ?? "";
      return row(name, element("span", { className: "failing", title }, "unreachable"), member.partitions.length, "", "", "", "");
    }
    const rate = [element("meter", { max: Math.max(10, ...rates), value: rates[at] }), rates[at].toFixed(1)];
    return row(name, state(member), member.partitions.length, rate, load.queued, load.running, span(load.failing ? "failing" : "", load.failing));
  }));
  drawRing(ring);
  $("summary").textContent = `Ring ${ring.namespace}/${ring.name} · replicas: ${ring.members.length} · controllers: ${ring.controllers.length}`;
}

const label = (key) => `${key.kind} ${key.namespace ? `${key.namespace}/` : ""}${key.name}`;
const link = (key) => element("a", { href: `#${new URLSearchParams(key)}` }, label(key));

const missing = (unreachable) => unreachable.map((it) => ` ${it.identity} did not answer: ${it.reason}.`).join("");
const filter = () => new URLSearchParams({ all: $("all").value, namespace: $("namespace").value.trim() });

// An object is kept if each word is in its name or in its cause.
function drawProblems() {
  if (!found) return;
  const words = $("words").value.toLowerCase().split(/\s+/);
  const matching = found.problems.map(({ cause, objects, omittedObjects }) => {
    const left = words.filter((word) => !cause.toLowerCase().includes(word));
    const kept = objects.filter((key) => left.every((word) => label(key).toLowerCase().includes(word)));
    return { cause, kept, total: kept.length + (left.length ? 0 : omittedObjects) };
  }).filter(({ total }) => total);
  fill("causes", matching.map(({ cause, kept, total }) => {
    const shown = kept.slice(0, SHOWN_OBJECTS);
    const rest = total > shown.length ? [span("dim", `and ${total - shown.length} more`)] : [];
    return element("li", {}, span("stuck", cause), element("p", {}, ...shown.map(link), ...rest));
  }));
  const total = found.problems.length + found.omittedProblems;
  const lacking = found.unexamined.length ? ` Not examined: ${found.unexamined.join(", ")}.` : "";
  $("stuck").textContent = (total ? `Causes: ${matching.length} of ${total}.` : "Nothing is stuck.") + lacking + missing(found.unreachable);
}

async function showProblems() {
  found = await get("problems");
  drawProblems();
}

async function showKeys() {
  const asked = filter();
  const { keys, total, unreachable } = await get("keys", asked);
  if (`${asked}` !== `${filter()}`) return;
  fill("keys", keys.map((it) => {
    const error = it.last?.error ?? "";
    return row(link(it.key), it.controller, it.owner, span(it.state, it.state), element("span", { title: error }, error));
  }));
  const shown = keys.length < total ? `The first ${keys.length} of ${total}.` : "Click an object to have it explained.";
  $("count").textContent = (total ? shown : $("all").value === "true" ? "There is no key." : "No key is failing.") + missing(unreachable);
}

function branch(object) {
  const facts = [["sees", object.sees], ["waits for", object.waitsFor], ["next", object.next]].flatMap(([name, lines]) =>
    lines.flatMap((line, at) => [element("dt", {}, at ? "" : name), element("dd", {}, line)]));
  const rest = [[object.omittedChildren, "no worse than these"], [object.unexaminedChildren, "not examined"]]
    .filter(([count]) => count)
    .map(([count, what]) => element("li", { className: "dim" }, `${count} more, ${what}`));
  return element("li", {},
    link(object.key), " ", span(object.health, object.health), span("dim", ` · ${object.location.owner || "no owner"}`),
    element("dl", {}, ...facts), element("ul", {}, ...object.children.map(branch), ...rest));
}

async function showExplanation() {
  const asked = location.hash;
  $("explanation").hidden = asked.length < 2;
  if ($("explanation").hidden) return;
  const { verdict, health, object, unreachable } = await get("explain", asked.slice(1));
  if (asked !== location.hash) return;
  Object.assign($("verdict"), { className: health, textContent: verdict + missing(unreachable) });
  fill("tree", [branch(object)]);
}

const problems = new Map();

async function attempt(show) {
  await show().then(() => problems.delete(show), (error) => problems.set(show, error.message));
  $("problem").textContent = [...new Set(problems.values())].join(" ");
}

async function poll(show, interval, wanted = () => true) {
  for (;;) {
    if (!document.hidden && $("login").hidden && wanted()) await attempt(show);
    await new Promise((done) => setTimeout(done, interval));
  }
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  [token, $("token").value, $("login").hidden] = [$("token").value.trim(), "", true];
  [showProblems, showRing, showKeys, showExplanation].forEach(attempt);
};
$("filter").onsubmit = $("filter").onchange = (event) => {
  event.preventDefault();
  attempt(showKeys);
};
$("search").onsubmit = $("search").oninput = (event) => {
  event.preventDefault();
  drawProblems();
};
window.onhashchange = () => {
  Object.assign($("verdict"), { className: "dim", textContent: "Looking…" });
  fill("tree", []);
  attempt(showExplanation).then(() => $("explanation").scrollIntoView({ block: "nearest" }));
};
poll(showProblems, 5000);
poll(showRing, 1000);
// Listing idle keys makes every replica replay its caches, so that is done only on request.
poll(showKeys, 2000, () => $("all").value === "false");
poll(showExplanation, 10000);
