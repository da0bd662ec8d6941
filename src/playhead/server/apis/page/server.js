// Calls to the server, and the few helpers that the other files share. They form one module.

const byId = (id) => document.getElementById(id);
const origin = new URL(".", location.href).href; // It keeps the path that a proxy may add.
const number = (value) => Math.round(value).toLocaleString("en");

/** Makes an element. Strings among its children become text, never markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Makes a row of a bar chart. `share` is from 0 to 1. */
function bar(label, value, share) {
  const row = element("li", "", element("span", "", label), element("span", "", value));
  row.style.setProperty("--share", `${100 * share}%`);
  return row;
}

let key = "";
try {
  key = sessionStorage.getItem("playhead-key") ?? "";
} catch {
  // A browser that blocks storage asks again after a reload.
}

let asking = null; // Several requests may be refused at once.

function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    if (key) byId("key-note").replaceChildren(element("span", "problem", "That key was refused."));
    dialog.onclose = () => {
      key = byId("key").value.trim().replace(/[^!-~]/g, "");
      byId("key").value = "";
      try {
        sessionStorage.setItem("playhead-key", key);
      } catch {
        // As above.
      }
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

/** Gets `path`, or posts `body` to it. Asks for a key until the server takes one. */
async function call(path, body, signal) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (key) headers.Authorization = `Bearer ${key}`;
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await fetch(origin + path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const reply = await response.json().catch(() => null);
      throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
    }
    await askForKey();
  }
}

const callJson = async (path, body) => (await call(path, body)).json();

/** Yields the chunks of a streamed reply. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server broke off its reply.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

const selects = [...byId("models").children];

/** Fills the lists of models. Adapters come and go while the page is open. */
async function listModels() {
  const names = (await callJson("v1/models")).data.map((card) => card.id);
  selects.forEach((select, side) => {
    if ([...select.options].map((option) => option.value).join("\n") === names.join("\n")) return;
    const chosen = select.value;
    select.replaceChildren(...names.map((name) => new Option(name, name)));
    select.value = names.includes(chosen) ? chosen : (names[side] ?? names[0]);
  });
}
