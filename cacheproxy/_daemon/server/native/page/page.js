// Names and messages come from users, so they reach the page only as text nodes.
"use strict";

const POLL_MS = 2000;
const PATIENCE_MS = 10000;
// The headline figures cover this long.
const RECENT_S = 10;
// The share of the time that readers may wait before the page calls it waiting.
const WAITING_SHARE = 0.05;
const RESULTS = ["hit", "prefetched", "waited", "miss"];
const SHOWN_FAILURES = 3;

const byId = (id) => document.getElementById(id);
const put = (id, text) => { byId(id).textContent = text; };
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const count = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 10 ? 1 : 0 });
const percent = (share) => `${Math.floor(share * 100)}%`;
const readsOf = (counts) => sum(RESULTS.map((result) => counts[result]));
const hitRateOf = (counts) => (readsOf(counts) ? (counts.hit + counts.prefetched) / readsOf(counts) : null);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes * 1.0005, 1)) / 3), 5);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${count(seconds * 1000)} ms`;
  if (seconds < 120) return `${count(seconds)} s`;
  if (seconds < 7200) return `${count(seconds / 60)} min`;
  return seconds < 172800 ? `${count(seconds / 3600)} h` : `${count(seconds / 86400)} days`;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function bar(shares) {
  return element("div", "bar", ...Object.entries(shares).map(([tone, share]) => {
    const part = element("span", tone);
    part.style.width = `${Math.max(0, share || 0) * 100}%`;
    return part;
  }));
}

function fillTable(id, rows, whenEmpty) {
  const cell = (content) => (content instanceof HTMLTableCellElement ? content : element("td", "", content));
  const empty = [Object.assign(element("td", "", whenEmpty), { colSpan: 8 })];
  byId(id).replaceChildren(...(rows.length ? rows : [empty]).map((row) => element("tr", "", ...row.map(cell))));
}

// What each total gained a second between two samples.
function ratesBetween(before, after) {
  const seconds = Math.max(after.uptime_s - before.uptime_s, 0.001);
  const rates = Object.keys(after).map((name) => [name, (after[name] - before[name]) / seconds]);
  return { ...Object.fromEntries(rates), at: after.uptime_s };
}

function roundUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= number);
}

// `series` maps a tone to a function of a point. Null leaves a gap in a line.
function draw(id, points, series, { label, stacked = false, least = 1 }) {
  const svg = byId(id);
  const [left, right, top, bottom] = [58, svg.clientWidth - 2, 8, svg.clientHeight - 18];
  const readers = Object.values(series);
  const layers = Object.keys(series).map((tone, layer) => ({
    tone,
    values: points.map((point) =>
      (stacked ? sum(readers.slice(0, layer + 1).map((read) => read(point))) : readers[layer](point))),
  }));
  const most = roundUp(Math.max(least, ...layers.flatMap((layer) => layer.values)));
  const end = points.at(-1).at;
  const span = Math.max(end - points[0].at, 30);
  const y = (value) => bottom - (value / most) * (bottom - top);
  const place = (value, index) => `${right - ((end - points[index].at) / span) * (right - left)},${y(value)}`;

  svg.replaceChildren(
    ...[0, most / 2, most].flatMap((value) => [
      shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
    ]),
    shape("text", { x: left, y: bottom + 15 }, `${duration(span)} ago`),
    shape("text", { x: right, y: bottom + 15, "text-anchor": "end" }, "now"),
  );
  layers.forEach(({ tone, values }, layer) => {
    if (stacked) {
      const floor = (layers[layer - 1]?.values ?? values.map(() => 0)).map(place).reverse();
      svg.append(shape("polygon", { class: tone, points: [...values.map(place), ...floor].join(" ") }));
      return;
    }
    const runs = values.map((value, index) => (value === null ? "|" : place(value, index))).join(" ").split("|");
    for (const run of runs.filter((text) => text.trim())) {
      // The repeated point makes a run of one a dot.
      svg.append(shape("polyline", { class: tone, points: `${run.trim().split(" ")[0]} ${run}` }));
    }
  });
}

function showTraffic(status, samples, recent) {
  const points = samples.slice(1).map((sample, index) => ratesBetween(samples[index], sample));
  // The newest sample may be only a moment after the one before, and its rate noise.
  if (points.length > 1) points[points.length - 1] = ratesBetween(samples.at(-3), samples.at(-1));
  const [lately, ever] = [hitRateOf(recent), hitRateOf(status.reads)];
  put("hit-rate", lately === null ? "–" : percent(lately));
  put("hit-rate-note", ever === null ? "no reads yet" : `${percent(ever)} since the start`);
  put("reads", `${count(readsOf(recent))}/s`);
  put("reads-note", `${count(readsOf(status.reads))} since the start`);
  put("throughput", `${size(recent.read_bytes)}/s`);
  put("throughput-note", `${size(recent.fetched_bytes)}/s from the origin`);

  const byResult = Object.fromEntries(RESULTS.map((result) => [result, (point) => point[result]]));
  const bytes = { fetched: (point) => point.fetched_bytes, hit: (point) => point.read_bytes };
  draw("hit-rate-chart", points, { hit: hitRateOf }, { label: percent });
  draw("reads-chart", points, byResult, { label: count, stacked: true, least: 2 });
  draw("throughput-chart", points, bytes, { label: size, least: 1000 });
}

function showJobs(jobs) {
  fillTable("jobs", jobs.map((job) => {
    const unread = (manifest) => manifest.read + manifest.skipped + manifest.failed < manifest.total;
    const epoch = job.manifests.find(unread) ?? job.manifests.at(-1);
    const { state = "idle", total = 0, read = 0, skipped = 0, ready = 0 } = epoch ?? {};
    const failed = sum(job.manifests.map((manifest) => manifest.failed));
    return [
      job.job,
      state,
      bar({ hit: (read + skipped) / total, prefetched: (ready - read - skipped) / total }),
      `${count(read)} of ${count(total)}`,
      `${count(job.lead_objects)} objects`,
      size(job.fetched_bytes),
      duration(job.waited_s),
      element("td", failed ? "bad" : "", count(failed)),
    ];
  }), "No job is running. A manifest lets the daemon fetch ahead of its readers.");
  const failures = jobs.flatMap((job) => job.manifests).flatMap((manifest) => manifest.failures);
  byId("failures").replaceChildren(
    ...failures.slice(0, SHOWN_FAILURES).map(({ url, message }) => element("li", "", `${url}: ${message}`)),
  );
}

function showCache(cache) {
  const share = Math.min(cache.used_bytes / cache.capacity_bytes || 0, 1);
  put("fill", `${size(cache.used_bytes)} of ${size(cache.capacity_bytes)}`);
  byId("fill-bar").replaceChildren(bar({ [cache.disk_healthy ? "prefetched" : "bad"]: share }));
  const objects = `${count(cache.objects)} objects${cache.loading ? ", and still loading," : ""}`;
  const pins = cache.pins ? `; ${size(cache.pinned_bytes)} kept by ${count(cache.pins)} ${cache.pins > 1 ? "pins" : "pin"}` : "";
  const isOne = cache.disks.length === 1;
  put("fill-note", `${objects} ${isOne ? `in ${cache.directory} on ${cache.device}` : `on ${cache.disks.length} disks`}${pins}`);
  byId("disks").parentElement.hidden = isOne;
  fillTable("disks", (isOne ? [] : cache.disks).map((disk) => [
    Object.assign(element("td", "", disk.directory), { title: disk.device }),
    element("td", disk.state === "ok" ? "good" : "bad", disk.state),
    `${size(disk.used_bytes)} of ${size(disk.capacity_bytes)}`,
    count(disk.errors),
  ]), "");
}

function showOrigins(origins, recent) {
  fillTable("origins", Object.entries(origins).map(([store, origin]) => {
    const errors = recent[`${store}_errors`];
    const health = element("td", errors ? "bad" : "good", errors ? `${count(errors)} errors/s` : "no recent errors");
    health.title = Object.entries(origin.errors).map(([code, times]) => `${code}: ${times}`).join("\n");
    return [
      store,
      health,
      origin.mean_latency_s === null ? "–" : duration(origin.mean_latency_s),
      `${count(origin.in_flight)} of ${count(origin.concurrency_limit)}`,
      ...[sum(Object.values(origin.requests)), origin.retries, origin.hedges].map(count),
    ];
  }), "No request has gone to a bucket yet.");
}

function verdictOn(status, recent) {
  if (!status.cache.disk_healthy && status.cache.disks.some((disk) => disk.state === "ok")) {
    return ["bad", "A disk of the cache is failing or missing", "The other disks take its share until it is back."];
  }
  if (!status.cache.disk_healthy) {
    return ["bad", "The cache's disk is full or failing", "Reads go to the origin until it takes writes again."];
  }
  if (recent.waited_s >= WAITING_SHARE) {
    const cure = status.jobs.length
      ? "The origin is behind the readers: cacheproxy doctor URL finds the bottleneck."
      : "Post a manifest, so that objects are fetched before they are read.";
    return ["slow", "The trainer is waiting on data", `A reader waits ${percent(Math.min(recent.waited_s, 1))} of the time. ${cure}`];
  }
  if (readsOf(recent)) {
    return ["good", "The trainer is not waiting on data", `Readers waited ${duration(status.waited_s)} since the start.`];
  }
  const fetching = Object.values(status.origins).some((origin) => origin.in_flight);
  return ["", fetching ? "Fetching" : "Idle", `No read has ended in the last ${RECENT_S} s.`];
}

function showVerdict(tone, headline, advice) {
  byId("verdict").className = tone;
  put("headline", headline);
  put("advice", advice);
}

function show(status, history) {
  const samples = history.samples.map((row) => Object.fromEntries(history.columns.map((name, i) => [name, row[i]])));
  const now = samples.at(-1);
  const recent = ratesBetween(samples.findLast((s) => s.uptime_s <= now.uptime_s - RECENT_S) ?? samples[0], now);
  put("about", `version ${status.version}, up for ${duration(status.uptime_s)}`);
  showVerdict(...verdictOn(status, recent));
  showTraffic(status, samples, recent);
  showJobs(status.jobs);
  showCache(status.cache);
  showOrigins(status.origins, recent);
}

class NeedsToken extends Error {}

async function ask(path) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (response.status === 401) throw new NeedsToken(token ? "That is not this daemon's token" : "This daemon needs its token");
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

async function refresh() {
  try {
    const [status, history] = [await ask("v1/status"), await ask("v1/history")];
    Object.assign(byId("figures"), { hidden: false, className: "" });
    show(status, history);
  } catch (error) {
    byId("figures").className = "stale";
    if (error instanceof NeedsToken) {
      showVerdict("slow", error.message, "Paste the text of its --token-file. It is kept until this tab closes.");
      byId("sign-in").hidden = false;
      return;
    }
    showVerdict("bad", "The daemon does not answer", `Trying again. (${error.message})`);
  }
  setTimeout(refresh, POLL_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("sign-in").reset();
  byId("sign-in").hidden = true;
  refresh();
});
refresh();
