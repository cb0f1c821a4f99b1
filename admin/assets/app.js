// The dashboard's pages. The part of the address after # says which, as parameters.

import {
  barChart, bodyText, bytes, card, confirmed, count, div, exactly, facts, h, lineChart, period, soft, span, table, text, tile, when,
} from "./ui.js";

const REFRESH_MS = 1000, SAMPLES = 60, PAGE_SIZE = 25, BODY_BYTES = 64 * 1024;
const REASONS = ["rejected", "delivery_limit", "expired", "maxlen", "corrupt"];
const RATES = [["enqueued", "blue"], ["acked", "green"], ["retried", "amber"], ["died", "red"]];

const overviews = []; // the latest last
let refresh = async () => {}; // redraws the live part of the page
let noticeTimer;

const byId = (id) => document.getElementById(id);
const overview = () => overviews.at(-1);
const query = (params) => new URLSearchParams(Object.entries(params).filter(([, value]) => value));
const link = (params, label, props = {}) => h("a", { href: `#${query(params)}`, ...props }, label);
const isDead = (queue) => queue.endsWith(".dead");

async function call(endpoint, params = {}, method = "GET") {
  const response = await fetch(`api/${endpoint}?${query(params)}`, { method });
  const answer = await response.json().catch(() => ({ error: `the server answered ${response.status}` }));
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function notify(message, tone) {
  Object.assign(byId("notice"), { textContent: text(message), className: tone, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").hidden = true), tone === "red" ? 20000 : 5000);
}

// action returns a button that calls the API, or nothing for somebody who may only look.
function action(label, endpoint, params, { className = "", ask, typed, done, next } = {}) {
  return overview().may_act && h("button", {
    className,
    async onclick() {
      if (ask && !(await confirmed(ask, label, typed))) return;
      this.disabled = true;
      try {
        notify(done(await call(endpoint, params, "POST")), "green");
        if (next) history.replaceState(null, "", `#${query(next)}`);
      } catch (error) {
        notify(error.message, "red");
      }
      await show();
    },
  }, label);
}

function messageActions(queue, m, next) {
  const params = { queue, id: m.id };
  return [
    m.dead_letter && action("Redrive", "redrive", params, { next, done: () => `Message ${m.id} is back in ${m["x-death"][0].queue}.` }),
    m.state === "delayed" && action("Deliver now", "reschedule", { ...params, at: "now" }, { next, done: () => `Message ${m.id} is due now.` }),
    action(m.dead_letter ? "Delete" : "Cancel", "cancel", params, {
      next, className: "red", ask: `Remove message ${m.id} for good?`,
      done: (answer) => `Message ${m.id} is gone.${answer.in_flight ? " A consumer already had it." : ""}`,
    }),
  ];
}

// rateChart plots the change of the counters between the last overviews, for the queues that pick accepts.
function rateChart(pick) {
  const total = (o, counter) => o.queues.reduce((sum, q) => sum + (pick(q) ? q[counter] : 0), 0);
  const rates = (counter) => overviews.slice(1).map((o, i) =>
    (1000 * Math.max(0, total(o, counter) - total(overviews[i], counter))) / Math.max(1, new Date(o.time) - new Date(overviews[i].time)));
  return card("Messages a second", lineChart(RATES.map(([counter, colour]) => [counter, colour, rates(counter)]), SAMPLES, "a minute ago"));
}

const age = (n, seconds) => (n ? period(seconds) : "");
const slowTone = (seconds) => (seconds >= 60 ? "amber" : "");
const pausedPill = (q) => q.paused && span("pill amber", q.paused_until ? ["resumes ", when(q.paused_until)] : "paused");

function depthTiles(queues) {
  const sum = (field) => queues.reduce((total, q) => total + q[field], 0);
  const oldest = (field) => Math.max(0, ...queues.map((q) => q[`oldest_${field}_seconds`]));
  const waitTile = (label, field, none) =>
    tile(label, count(sum(field)), sum(field) ? `oldest ${period(oldest(field))}` : none, slowTone(oldest(field)));
  return [
    waitTile("Ready", "ready", "no backlog"),
    tile("Delayed", count(sum("delayed")), "not due yet"),
    waitTile("Unacked", "unacked", "none in flight"),
    tile("Dead letters", count(sum("dead")), `${count(sum("discarded"))} discarded`, sum("dead") ? "red" : ""),
  ];
}

// update replaces an element's children only if they differ, so that a click or a selection survives a refresh.
function update(element, ...children) {
  const fresh = h(element.localName, { className: element.className }, ...children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

function overviewPage() {
  const tiles = div("tiles"), rates = div(""), list = div("");
  const filter = h("input", { type: "search", placeholder: "Filter by name", ariaLabel: "Filter by name", oninput: () => redraw() });
  function redraw() {
    const o = overview(), matching = o.queues.filter((q) => q.name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    update(tiles, depthTiles(o.queues), tile("Disk", bytes(o.disk_bytes), `${bytes(o.live_bytes)} live`, o.disk_full ? "red" : ""));
    update(rates, rateChart(() => true));
    update(list, table([
      ["Queue", "wrap", (q) => [link({ queue: q.name }, text(q.name)), " ", pausedPill(q)]],
      ["Ready", "number", (q) => count(q.ready)],
      ["Oldest ready", "number wide", (q) => span(slowTone(q.oldest_ready_seconds), age(q.ready, q.oldest_ready_seconds))],
      ["Delayed", "number", (q) => count(q.delayed)],
      ["Unacked", "number", (q) => count(q.unacked)],
      ["Oldest unacked", "number wide", (q) => span(slowTone(q.oldest_unacked_seconds), age(q.unacked, q.oldest_unacked_seconds))],
      ["Dead", "number", (q) => link({ queue: `${q.name}.dead` }, count(q.dead), { className: q.dead ? "red" : "soft" })],
    ], matching, "No queues."));
  }
  redraw();
  return { redraw, content: [overview().failure && card("The store has failed", span("red", text(overview().failure))), tiles, rates, card(div("row", h("h2", {}, "Queues"), filter), list)] };
}

function finder(queue) {
  const input = h("input", { type: "search", placeholder: "Find by ID or key", ariaLabel: "Find by ID or key" });
  async function find(event) {
    event.preventDefault();
    const value = input.value, queues = isDead(queue) ? [queue] : [queue, `${queue}.dead`];
    for (const params of [{ queue, key: value }, { queue, key: value.trim() }, ...queues.map((queue) => ({ queue, id: value }))]) {
      const m = await call("message", { ...params, body_bytes: "0" }).catch(() => null);
      if (m) return (location.hash = query({ queue: params.queue, id: m.id }));
    }
    notify(`No message has the ID or holds the key ${value}.`, "red");
  }
  return h("form", { onsubmit: find }, input);
}

async function messageList(route, tabs) {
  const { queue } = route, page = await call("messages", { ...route, limit: PAGE_SIZE }), death = (m) => m["x-death"]?.[0] ?? {};
  const details = isDead(queue)
    ? [["Died", "wide", (m) => when(death(m)["last-time"])], ["Reason", "wide", (m) => span("pill red", death(m).reason)], ["Cause", "clip", (m) => text(death(m).cause)]]
    : [["State", "wide", (m) => m.state], ["Due", "", (m) => when(m.deliver_at)], ["Attempt", "number wide", (m) => m.attempt]];
  return card(div("row", h("h2", {}, "Messages"), finder(queue)), div("row", tabs),
    table([
      ["ID", "", (m) => link({ queue, id: m.id }, m.id)],
      ...details,
      ["Key", "clip wide mono", (m) => text(m.key)],
      ["Body", "clip wide mono", (m) => (m.damage ? span("red", "damaged") : m.cut && !m.body ? soft(bytes(m.size)) : text(m.body))],
      ["", "", (m) => div("row", messageActions(queue, m))],
    ], page.messages, page.next ? "None so far." : "No messages."),
    (route.after || page.next) && div("row",
      route.after && link({ ...route, after: "" }, "First page", { className: "tab" }),
      page.next && link({ ...route, after: page.next }, "Next page", { className: "tab" })));
}

const tab = (params, label, current) => link(params, label, { className: "tab", ariaCurrent: current ? "true" : null });

const purgeAction = (queue, stats) => action("Purge", "purge", { queue }, {
  className: "red", typed: "purge", done: (answer) => `Removed ${count(answer.messages)} from ${queue}.`,
  ask: `Remove every waiting message (${count(stats.ready + stats.delayed)} now) from ${text(queue)} for good?`,
});

async function queuePage(route) {
  const { queue } = route, tiles = div("tiles"), charts = div("columns");
  const detail = await call("queue", { queue });
  function draw({ stats, due }) {
    update(tiles, depthTiles([stats]));
    update(charts, rateChart((q) => q.name === queue),
      card("Falls due within", barChart(due.map((d) => [d.within_seconds ? period(d.within_seconds) : "later", d.messages]))));
  }
  draw(detail);
  return {
    redraw: async () => draw(await call("queue", { queue })),
    content: [
      div("row", h("h1", {}, text(queue), " ", pausedPill(detail.stats)),
        link({ queue: detail.dead_queue }, "Dead letters", { className: "tab" }),
        detail.stats.paused
          ? action("Resume", "resume", { queue }, { className: "primary", done: () => `${queue} is delivering again.` })
          : action("Pause", "pause", { queue }, { done: () => `${queue} is paused.` }),
        purgeAction(queue, detail.stats)),
      tiles, charts,
      await messageList(route, ["", "ready", "delayed", "unacked"].map((state) => tab({ queue, state }, state || "all", state === (route.state ?? "")))),
      div("columns", card("Config", facts(detail.config.map(([name, value]) => [name, text(value)]))), card("Bindings", table(
        [["Exchange", "clip", (b) => text(b[0])], ["Kind", "", (b) => b[1]], ["Key", "wrap mono", (b) => text(b[2])]],
        (detail.bindings ?? []).slice(0, 100), "None: it is enqueued to directly."),
      detail.bindings?.length > 100 && soft(`The first 100 of ${count(detail.bindings.length)}.`))),
    ],
  };
}

async function deadPage(route) {
  const { queue, reason, cause } = route;
  const [{ stats }, { causes, scanned }] = await Promise.all([call("queue", { queue }), call("causes", { queue, reason })]);
  const matching = reason ? stats.dead_by_reason[reason] : stats.dead;
  const which = `${reason ? ` that died as ${reason}` : ""}${cause ? ` with "${text(cause)}" in its cause` : ""}`;
  return {
    content: [
      div("row", h("h1", {}, text(queue)),
        matching > 0 && action(which ? "Redrive matching" : "Redrive all", "redrive", { queue, reason, cause, all: true }, {
          className: "primary", ask: `Send back every dead letter${which}?`, done: (answer) => `Sent back ${count(answer.messages)}.`,
        }),
        purgeAction(queue, stats)),
      card("Why they died", table([
        ["Letters", "", (c) => count(c.messages)],
        ["Reason", "", (c) => span("pill red", c.reason)],
        ["Cause", "wrap", (c) => link({ queue, reason: c.reason, cause: c.cause }, text(c.cause) || "(none given)")],
      ], causes, "No dead letters."), scanned < matching && soft(`Among the oldest ${count(scanned)} of ${count(matching)}.`)),
      await messageList(route, [
        tab({ queue }, `all ${count(stats.dead)}`, !reason),
        REASONS.filter((r) => stats.dead_by_reason[r]).map((r) => tab({ queue, reason: r }, `${r} ${count(stats.dead_by_reason[r])}`, r === reason && !cause)),
        cause && tab(route, `cause: ${text(cause).slice(0, 40)}`, true),
      ]),
    ],
  };
}

async function messagePage({ queue, id }) {
  const m = await call("message", { queue, id, body_bytes: BODY_BYTES });
  const headers = [...Object.entries(m.headers ?? {}), ...(m.binary_headers ?? [])];
  return {
    content: [
      div("row", h("h1", {}, `Message ${m.id}`), messageActions(queue, m, { queue })),
      m["x-death"] && card("Deaths, newest first", table([
        ["Queue", "clip", (d) => link({ queue: d.queue }, text(d.queue))],
        ["Reason", "", (d) => span("pill red", d.reason)],
        ["Cause", "wrap", (d) => text(d.cause)],
        ["Count", "number", (d) => d.count],
        ["Attempts", "number", (d) => d.attempts],
        ["First", "", (d) => when(d.time)],
        ["Last", "", (d) => when(d["last-time"])],
        ["Route", "clip mono", (d) => text([d.exchange, ...(d["routing-keys"] ?? [])].filter(Boolean).join(" / "))],
      ], m["x-death"])),
      div("columns",
        card("Details", facts([
          ["State", m.state], ["Key", text(m.key)], ["Due", exactly(m.deliver_at)], ["Enqueued", exactly(m.enqueued_at)],
          ["Expires", exactly(m.expires_at)], ["Attempt", `${m.attempt}${m.redelivered ? ", redelivered" : ""}`],
          ["Exchange", text(m.exchange)], ["Routing key", text(m.routing_key)],
        ])),
        card("Headers", headers.length ? facts(headers.map(([name, value]) => [text(name), text(value) || " "])) : span("soft", "None."))),
      card(div("row", h("h2", {}, "Body"), soft(m.cut ? `the first ${bytes(BODY_BYTES)} of ${bytes(m.size)}` : bytes(m.size ?? 0))), h("pre", {}, bodyText(m.body))),
    ],
  };
}

async function sample() {
  let health = ["unreachable", "red"];
  try {
    overviews.push(await call("overview"));
    overviews.splice(0, overviews.length - SAMPLES - 1);
    health = overview().failure ? ["failed", "red"] : overview().disk_full ? ["disk full", "red"] : ["healthy", "green"];
  } finally {
    Object.assign(byId("health"), { textContent: health[0], className: `pill ${health[1]}` });
  }
}

async function show() {
  const asked = location.hash, route = Object.fromEntries(new URLSearchParams(asked.slice(1))), { queue, id } = route;
  let page;
  try {
    if (!overview()) await sample();
    page = await (!queue ? overviewPage : id ? messagePage : isDead(queue) ? deadPage : queuePage)(route);
  } catch (error) {
    page = { content: [card("This cannot be shown", span("red", text(error.message)))] };
  }
  if (asked !== location.hash) return; // the reader has moved on
  const parent = queue?.replace(/\.dead$/, "");
  const crumbs = [queue && link({ queue: parent }, text(parent)), queue !== parent && link({ queue }, "dead letters"), id].filter(Boolean);
  byId("crumbs").replaceChildren(...crumbs.flatMap((crumb) => [" / ", crumb]));
  byId("view").replaceChildren(...page.content.filter(Boolean));
  document.title = queue ? `${text(queue)} · dueq` : "dueq";
  refresh = page.redraw ?? (() => {});
}

if (new URLSearchParams(location.search).has("token")) history.replaceState(null, "", location.pathname + location.hash);
addEventListener("hashchange", show);
await show();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  if (!document.hidden) await sample().then(() => refresh()).catch(() => {}); // the health pill tells
}
