// Draws the report that /memory gives.
const ITEMS = {
  runtime: "Runtime", weights: "Weights", activations: "Activations", graphs: "Graphs", kv_cache: "KV cache",
  staging: "Staging", adapters: "Adapters", reserve: "Request reserve",
  image_tower: "Image tower", image_work: "Image work", expert_cache: "Expert cache", draft_model: "Draft model",
};
const TIERS = { device: "KV cache on the device", host: "KV cache in host RAM", disk: "KV cache on disk" };
const total = (parts) => parts.reduce((sum, part) => sum + part.bytes, 0);

function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
  return bytes >= 2 ** 20 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${Math.round(bytes / 2 ** 10)} KiB`;
}

function meter(name, parts, capacity, capacityName = "", fullBytes = capacity) {
  const bar = element("div", "bar"), legend = element("div", "legend");
  for (const { label, bytes, color } of parts.filter((part) => part.bytes > 0)) {
    const segment = element("div", ""), swatch = element("i", "");
    segment.style.background = swatch.style.background = `var(--${color})`;
    segment.style.width = `${(100 * bytes) / Math.max(fullBytes ?? 0, total(parts))}%`;
    segment.title = `${label ?? name}: ${size(bytes)}`;
    bar.append(segment);
    if (label) legend.append(element("span", "", swatch, `${label} ${size(bytes)}`));
  }
  const figure = size(total(parts)) + (capacity == null ? "" : ` of ${size(capacity)} ${capacityName}`);
  const caption = element("div", "caption", element("b", "", name), element("span", "soft", figure));
  return element("div", "meter", caption, bar, legend);
}

const item = (name, bytes) => ({ label: ITEMS[name] ?? name, bytes, color: name in ITEMS ? name : "other" });

function planMeters({ devices, host, spill }) {
  const meters = devices.map(({ name, items, budget_bytes }) => {
    const parts = Object.entries(items).map((entry) => item(...entry));
    // Against a budget many times their size, the items would be slivers.
    return meter(name, parts, budget_bytes, "budget", budget_bytes > 4 * total(parts) ? 0 : budget_bytes);
  });
  const engine = { label: "Engine", bytes: host.peak_bytes - host.reserve_bytes, color: "other" };
  meters.push(meter("Host RAM in all", [engine, item("reserve", host.reserve_bytes)], host.budget_bytes, "budget"));
  const spilled = [
    { label: "KV in host RAM", bytes: spill.host_bytes, color: "cached" },
    { label: "KV on disk", bytes: spill.disk_bytes, color: "kv_cache" },
    { label: "Streamed weights", bytes: spill.weight_bytes, color: "weights" },
    { label: "Experts", bytes: spill.expert_bytes, color: "expert_cache" },
  ];
  return total(spilled) ? [...meters, meter("Room to spill", spilled)] : meters;
}

function liveMeters({ plan, measured, tiers, reserve }) {
  return [
    ...tiers.filter((tier) => tier.capacity_bytes > 0).map((tier) => meter(TIERS[tier.name], [
      { label: "Live sequences", bytes: tier.used_bytes, color: "kv_cache" },
      { label: "Prefix cache, free for the taking", bytes: tier.cached_bytes, color: "cached" },
    ], tier.capacity_bytes)),
    meter("Room for arriving requests", [{ bytes: reserve.used_bytes, color: "reserve" }], reserve.capacity_bytes),
    meter("Resident memory", [{ bytes: measured.host_bytes, color: "other" }], plan.host.peak_bytes, "planned"),
  ];
}

function renderMemory(report) {
  const { plan, measured, sequences, traffic, requests } = report;
  Object.assign(find("#gpu-warning"), { textContent: plan.gpu_warning ?? "", hidden: !plan.gpu_warning });
  find("#figures").replaceChildren(...[
    [count(plan.max_model_len), "tokens of context"],
    [count(plan.resident_tokens), "without spilling"],
    [size(measured.peak_host_bytes), `peak, of ${size(plan.host.peak_bytes)}`],
    [count(sequences.running), `running, ${count(sequences.spilled)} spilled`],
    [count(sequences.waiting), "waiting"],
  ].map(([figure, meaning]) => element("div", "", element("b", "", figure), element("span", "", meaning))));
  find("#plan").replaceChildren(...planMeters(plan));
  const decisions = plan.decisions.length ? plan.decisions : [{ rung: "Nothing", why: "The full context fits as it is." }];
  find("#decisions").replaceChildren(
    ...decisions.flatMap(({ rung, why, cost }) => [
      element("dt", "", rung.replaceAll("_", " ")), element("dd", "", why, cost ? `. Cost: ${cost}.` : "")]));
  find("#live").replaceChildren(...liveMeters(report));
  find("#traffic").textContent = `Since the start: ${size(traffic.spill_written_bytes)} of KV spilled, ` +
    `${size(traffic.spill_read_bytes)} read back, ${size(traffic.weight_read_bytes)} of weights streamed, ` +
    `${size(traffic.expert_read_bytes)} of experts read, ${count(traffic.preemptions)} preemptions.`;
  find("#requests").replaceChildren(...requests.oldest.map((request) => element("tr", "", ...[
    request.id, request.state, count(request.prompt_tokens), count(request.choices),
    `${request.age_seconds.toFixed(0)} s`,
  ].map((text) => element("td", "", text)))));
  const unlisted = requests.open - requests.oldest.length;
  find("#more").textContent = unlisted ? `And ${count(unlisted)} more.` : requests.open ? "" : "None.";
}
