// The dialog that shows a request as code. The key is never written into it.

const indented = (value, depth) => JSON.stringify(value, null, depth).replaceAll("\n", `\n${" ".repeat(depth)}`);
const shellQuoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

// For each route that OpenAI's client has: its method, and where its reply has the result.
const CLIENT_CALLS = {
  "v1/chat/completions": ["chat.completions", "choices[0].message.content"],
  "v1/completions": ["completions", "choices[0].text"],
  "v1/embeddings": ["embeddings", "data[0].embedding"],
};

const SNIPPETS = {
  curl: (path, body) => [
    `curl ${shellQuoted(origin + path)} \\`,
    ...(key ? ['  -H "Authorization: Bearer $PLAYHEAD_API_KEY" \\'] : []),
    "  -H 'Content-Type: application/json' \\",
    `  -d ${shellQuoted(indented(body, 2))}`,
  ],
  Python(path, body) {
    const secret = key ? 'os.environ["PLAYHEAD_API_KEY"]' : '"unused"';
    const [method, result] = CLIENT_CALLS[path] ?? [];
    const fields = Object.entries(body).map(([name, value]) => `    ${name}=${indented(value, 4)},`);
    const request = method
      ? [`reply = client.${method}.create(`, ...fields, ")", `print(reply.${result})`]
      : ["body = dict(", ...fields, ")", `print(client.post("${path.slice(2)}", body=body, cast_to=object))`];
    return [
      ...(key ? ["import os"] : []),
      "from openai import OpenAI",
      "",
      `client = OpenAI(base_url=${JSON.stringify(`${origin}v1`)}, api_key=${secret})`,
      ...request,
    ];
  },
  JavaScript: (path, body) => [
    `const response = await fetch(${JSON.stringify(origin + path)}, {`,
    '  method: "POST",',
    "  headers: {",
    '    "Content-Type": "application/json",',
    ...(key ? ["    Authorization: `Bearer ${process.env.PLAYHEAD_API_KEY}`,"] : []),
    "  },",
    `  body: JSON.stringify(${indented(body, 2)}),`,
    "});",
    "console.log(await response.json());",
  ],
};

/** Connects the Code button. `request` gives the path and the body to show. */
function offerSnippets(request) {
  let language = "curl";
  const buttons = Object.keys(SNIPPETS).map((name) => element("button", "", name));

  function show() {
    byId("snippet").textContent = SNIPPETS[language](...request()).join("\n");
    byId("copy").textContent = "Copy";
    for (const button of buttons) button.ariaPressed = button.textContent === language;
  }

  for (const button of buttons) {
    button.type = "button";
    button.onclick = () => {
      language = button.textContent;
      show();
    };
  }
  byId("languages").append(...buttons);
  byId("open-code").hidden = false;
  byId("open-code").onclick = () => {
    show();
    byId("code-dialog").showModal();
  };
  byId("copy").onclick = () => {
    // `navigator.clipboard` is absent on a plain HTTP page that is not on localhost.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  };
}
