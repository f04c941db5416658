// The chat. Its history lives in this tab alone.
let turns = [];
let running = null; // the AbortController of the reply that is arriving

async function* chunksOf(response) {
  if (!response.ok) {
    const failure = await response.json().catch(() => ({}));
    throw new Error(failure.message ?? `the server answered ${response.status}`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the reply had ended");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// One reply on the page: its folded reasoning, its text, and its speed.
class Reply {
  content = "";
  reasoning = "";
  #sentAt = performance.now();
  #first = null; // the time and the token count of the first chunk
  #figures = [];
  #thought = element("div", "text");
  #fold = element("details", "", element("summary", "", "Reasoning"), this.#thought);
  #text = element("div", "text");
  #speed = element("p", "speed", "Reading the prompt");
  node = element("div", "assistant", this.#fold, this.#text, this.#speed);

  constructor() {
    this.#fold.hidden = true;
  }

  add({ choices: [choice], usage }) {
    if (!choice) return;
    this.content += choice.delta.content ?? "";
    this.reasoning += choice.delta.reasoning ?? "";
    // Without --reasoning-parser, the reasoning comes in the content.
    const [, inline, answer] = this.content.match(/^\s*<think>(.*?)(?:<\/think>\s*(.*))?$/s) ?? [, "", this.content];
    const thought = this.reasoning || inline.trim();
    extend(this.#thought, thought);
    extend(this.#text, answer ?? "");
    this.#fold.hidden = !thought;

    const now = performance.now(), tokens = usage.completion_tokens;
    this.#first ??= { time: now, tokens };
    const rate = (1000 * (tokens - this.#first.tokens)) / (now - this.#first.time);
    this.#figures = [
      `${count(usage.prompt_tokens)} in, ${count(tokens)} out`,
      `first after ${((this.#first.time - this.#sentAt) / 1000).toFixed(1)} s`,
      ...(rate > 0 && rate < Infinity ? [`${rate.toFixed(1)} tokens/s`] : []),
    ];
    this.note(choice.finish_reason === "length" ? "cut off at the limit of tokens" : "");
  }

  note(words) {
    this.#speed.textContent = [...this.#figures, words].filter(Boolean).join(" · ");
  }
}

// Appending keeps what the reader has selected.
function extend(node, text) {
  const shown = node.firstChild;
  if (shown && text.startsWith(shown.data)) shown.appendData(text.slice(shown.length));
  else node.textContent = text;
}

// The conversation follows its end, unless the reader has scrolled up.
function following(change) {
  const list = find("#messages");
  const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  change();
  if (isAtEnd) list.scrollTop = list.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  find("#send").hidden = Boolean(controller);
  find("#stop").hidden = !controller;
}

async function send(text) {
  const conversation = turns, system = find("#system").value.trim();
  const question = { role: "user", content: text };
  const asked = element("div", "user text", text), reply = new Reply();
  find("#problem").textContent = find("#prompt").value = "";
  find("#messages").append(asked, reply.node);
  find("#messages").scrollTop = find("#messages").scrollHeight;
  setRunning(new AbortController());
  try {
    const body = JSON.stringify({
      messages: [...(system ? [{ role: "system", content: system }] : []), ...conversation, question],
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true },
    });
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal: running.signal };
    for await (const chunk of chunksOf(await call("/v1/chat/completions", options))) following(() => reply.add(chunk));
  } catch (error) {
    reply.note("stopped");
    if (error.name !== "AbortError") find("#problem").textContent = error.message;
    if (!reply.content && !reply.reasoning) { // nothing came, so the message goes back to be changed
      asked.remove();
      reply.node.remove();
      if (conversation === turns) find("#prompt").value ||= text;
      return;
    }
  } finally {
    setRunning(null);
  }
  conversation.push(question, { role: "assistant", content: reply.content, reasoning: reply.reasoning || null });
}

find("#compose").addEventListener("submit", (event) => {
  event.preventDefault();
  find("#prompt").focus();
  if (!running && find("#prompt").value.trim()) send(find("#prompt").value);
});
find("#prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  find("#compose").requestSubmit();
});
find("#stop").addEventListener("click", () => running?.abort());
find("#clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  find("#messages").replaceChildren();
  find("#problem").textContent = "";
  find("#prompt").focus();
});
