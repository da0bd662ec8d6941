// The conversation: one or two replies to each message, streamed, with their speed.

const EXAMPLES = {
  chat: ["Why is the sky blue?", "Write a haiku about a fast train.", "Reverse a string in Python."],
  plain: ["Once upon a time", "The three largest planets are", "def fibonacci(n):"],
};
const MOST_ALTERNATIVES = 5;
const PLAIN_MAX_TOKENS = 128; // A model that was not trained to chat seldom stops.

const isOn = (id) => byId(id).ariaPressed === "true";

/** Runs `change`, and keeps the conversation's end in view unless the reader has scrolled up. */
function following(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** One model's reply to one message. */
class Reply {
  constructor(path, body) {
    this.path = path;
    this.body = body;
    this.card = element("article", "reply");
    this.card.ariaLabel = `Reply of ${body.model}`;
  }

  /** Streams it into its card. With `alternatives` a number, shows its tokens' probabilities. */
  async run(alternatives, signal) {
    this.content = "";
    this.usage = null;
    this.hasTokens = alternatives !== null;
    this.text = element("div", "text");
    this.text.dir = "auto";
    this.thought = element("p");
    this.thinking = element("details", "", element("summary", "", "Reasoning"), this.thought);
    this.thinking.hidden = this.thinking.open = true;
    this.stats = element("p", "stats");
    this.card.replaceChildren(element("h2", "", this.body.model), this.thinking, this.text, this.stats);
    this.card.ariaBusy = true;
    this.addToken = this.hasTokens && showTokensIn(this.text);

    const body = { ...this.body, truncation: "auto", stream: true };
    body.stream_options = { continuous_usage_stats: true };
    if (this.hasTokens) {
      Object.assign(body, body.messages ? { logprobs: true, top_logprobs: alternatives } : { logprobs: alternatives });
    }
    this.sentAt = performance.now();
    this.firstAt = this.ending = null;
    try {
      for await (const chunk of chunksOf(await call(this.path, body, signal))) this.add(chunk);
    } catch (error) {
      if (signal.aborted) this.ending = "Stopped";
      else following(() => this.stats.before(element("p", "problem", error.message)));
    }
    this.card.ariaBusy = false;
    this.draw();
  }

  add({ choices: [choice], usage }) {
    this.usage = usage;
    this.lastAt = performance.now();
    if (!this.firstAt) [this.firstAt, this.firstTokens] = [this.lastAt, usage.completion_tokens];
    if (choice.finish_reason === "length") this.ending = "Cut at the length limit";
    this.content += choice.text ?? choice.delta.content ?? "";
    (this.unshown ??= []).push(choice);
    this.frame ??= requestAnimationFrame(() => this.draw()); // A layout for each token would lag.
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    following(() => {
      for (const choice of this.unshown?.splice(0) ?? []) {
        if (this.hasTokens) {
          scoresIn(choice).forEach(this.addToken);
          if (choice.finish_reason === "stop") this.text.lastChild?.classList.add("end");
          continue;
        }
        this.text.append(choice.text ?? choice.delta.content ?? "");
        this.thought.append(choice.delta?.reasoning_content ?? "");
      }
      this.thinking.hidden &&= !this.thought.textContent;
      this.stats.replaceChildren(...this.figures().map((parts) => element("span", "", ...parts)));
    });
  }

  figures() {
    const ending = this.ending ? [[this.ending]] : [];
    if (!this.usage) return ending;
    const { completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details } = this.usage;
    const bold = (value) => element("b", "", number(value));
    const seconds = (this.lastAt - this.firstAt) / 1000;
    const dropped = details.truncated_messages ? `${details.truncated_messages} oldest messages` : `${number(details.truncated_tokens)} tokens`;
    return [
      seconds > 0 && tokens > this.firstTokens && [bold((tokens - this.firstTokens) / seconds), " tokens/s"],
      [bold(tokens), tokens === 1 ? " token" : " tokens"],
      ["first in ", bold(this.firstAt - this.sentAt), " ms"],
      [bold(details.cached_tokens), ` of ${number(prompt)} prompt tokens cached`],
      details.truncated_tokens > 0 && [`Context full: ${dropped} left out`],
      ...ending,
    ].filter(Boolean);
  }
}

/** The page's conversation. Without `hasTemplate`, each message is a text for the model to go on with. */
class Conversation {
  constructor(hasTemplate, maxLogprobs) {
    this.hasTemplate = hasTemplate;
    this.alternatives = Math.min(MOST_ALTERNATIVES, maxLogprobs);
    this.turns = [];
    this.running = null;
  }

  /** Returns the path and the body that ask one side's model about `text`, after `turns`. */
  request(side, turns, text, seed) {
    const { system, ...numbers } = Object.fromEntries(new FormData(byId("settings")));
    const given = Object.entries(numbers).filter(([, value]) => value).map(([name, value]) => [name, Number(value)]);
    const [model, options] = [selects[side].value, { seed, ...Object.fromEntries(given) }];
    if (!this.hasTemplate) return ["v1/completions", { model, prompt: text, max_tokens: PLAIN_MAX_TOKENS, ...options }];
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const turn of turns) {
      const { content } = turn.replies[side] ?? turn.replies[0];
      if (content) messages.push({ role: "user", content: turn.text }, { role: "assistant", content });
    }
    return ["v1/chat/completions", { model, messages: [...messages, { role: "user", content: text }], ...options }];
  }

  /** Returns the request for the message being written, or else the last one that was sent. */
  latestRequest() {
    const [draft, last] = [byId("message").value, this.turns.at(-1)?.replies[0]];
    if (last && !draft) return [last.path, last.body];
    const [path, { seed, ...body }] = this.request(0, this.turns, draft || "Hello!");
    return [path, seed === undefined ? body : { ...body, seed }];
  }

  send(text) {
    // With one seed, two sides differ only by their models, and a reply can be run again.
    const seed = Math.floor(Math.random() * 1e6);
    const sides = isOn("compare") ? [0, 1] : [0];
    const replies = sides.map((side) => new Reply(...this.request(side, this.turns, text, seed)));
    this.turns.push({ text, replies });
    const asked = element("p", "asked", text);
    asked.dir = "auto";
    byId("turns").append(asked, element("div", "sides", ...replies.map((reply) => reply.card)));
    this.run(replies);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  /** Runs the last replies again, to get the probabilities that they were not asked for. */
  addProbabilities() {
    const replies = this.turns.at(-1)?.replies.filter((reply) => reply.usage && !reply.hasTokens) ?? [];
    if (this.running || !isOn("probabilities") || !replies.length) return;
    for (const reply of replies) {
      if (reply.ending === "Stopped") reply.body.max_tokens = reply.usage.completion_tokens;
    }
    this.run(replies);
  }

  async run(replies) {
    const running = (this.running = new AbortController());
    this.showState();
    const alternatives = isOn("probabilities") ? this.alternatives : null;
    await Promise.all(replies.map((reply) => reply.run(alternatives, running.signal)));
    this.running = null;
    this.showState();
    if (!running.signal.aborted) this.addProbabilities();
  }

  clear() {
    this.running?.abort();
    this.turns = [];
    byId("turns").replaceChildren();
    chooseToken(null);
    this.showState();
  }

  showState() {
    byId("welcome").hidden = this.turns.length > 0;
    byId("clear").hidden = !this.turns.length;
    byId("send").textContent = this.running ? "Stop" : "Send";
  }
}

function startChat(hasTemplate, maxLogprobs) {
  const conversation = new Conversation(hasTemplate, maxLogprobs);
  const message = byId("message");

  function onToggle(id, changed) {
    byId(id).onclick = () => {
      byId(id).ariaPressed = !isOn(id);
      changed(isOn(id));
    };
  }
  onToggle("compare", (on) => {
    selects[1].hidden = !on;
    document.body.classList.toggle("comparing", on);
  });
  onToggle("probabilities", (on) => {
    document.body.classList.toggle("scoring", on);
    conversation.addProbabilities();
  });

  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (conversation.running) return conversation.running.abort();
    if (message.value.trim()) conversation.send(message.value);
    message.value = "";
  };
  message.onkeydown = (event) => {
    if (event.key === "Escape") conversation.running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!conversation.running) byId("composer").requestSubmit();
  };
  byId("clear").onclick = () => {
    conversation.clear();
    message.focus();
  };
  byId("open-settings").onclick = () => byId("settings-dialog").showModal();
  byId("scroller").onscroll = () => chooseToken(chosenToken);

  for (const text of EXAMPLES[hasTemplate ? "chat" : "plain"]) {
    const button = element("button", "", text);
    button.onclick = () => conversation.send(text);
    byId("examples").append(button);
  }
  if (!hasTemplate) byId("invitation").textContent = "It has no chat template, so it goes on with whatever you write.";
  for (const each of document.querySelectorAll(".for-chat")) each.hidden = false;
  offerSnippets(() => conversation.latestRequest());
  conversation.showState();
  message.focus();
}
