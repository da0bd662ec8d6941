// A reply shown token by token, each tinted by how unsure the model was, with its alternatives.

const scoresOf = new WeakMap(); // For each token's element, its entry of `logprobs`.
let chosenToken = null;

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(1)}%`;
}

/** Shows a token's likeliest alternatives beside it, or with null hides them. */
function chooseToken(token) {
  const box = byId("alternatives");
  chosenToken?.classList.remove("chosen");
  chosenToken = token;
  box.hidden = !token;
  if (!token) return;
  token.classList.add("chosen");

  const written = scoresOf.get(token);
  const isWritten = (each) => each.token === written.token;
  const listed = written.top_logprobs.some(isWritten) ? written.top_logprobs : [...written.top_logprobs, written];
  box.firstChild.replaceChildren(...listed.map((each) => {
    const row = bar(JSON.stringify(each.token).replaceAll(" ", "\u00a0"), percent(each.logprob), Math.exp(each.logprob));
    row.classList.toggle("written", isWritten(each));
    return row;
  }));

  const place = token.getClientRects()[0] ?? token.getBoundingClientRect();
  const below = place.bottom + 6;
  const fitsBelow = below + box.offsetHeight < innerHeight;
  box.style.top = `${fitsBelow ? below : place.top - box.offsetHeight - 6}px`;
  box.style.left = `${Math.max(8, Math.min(place.left, innerWidth - box.offsetWidth - 8))}px`;
}

/** Makes `text` a view of tokens, and returns the function that adds one. */
function showTokensIn(text) {
  const decoder = new TextDecoder(); // A character may take several tokens.
  text.tabIndex = 0;
  text.role = "group";
  text.ariaLabel = "Reply. The arrow keys show each token's probability.";
  text.onpointerover = ({ target }) => chooseToken(scoresOf.has(target) ? target : null);
  text.onpointerleave = ({ pointerType }) => pointerType === "mouse" && chooseToken(null);
  text.onblur = () => chooseToken(null);
  text.onkeydown = (event) => {
    const step = { ArrowRight: "nextSibling", ArrowLeft: "previousSibling" }[event.key];
    if (step) chooseToken(text.contains(chosenToken) ? (chosenToken[step] ?? chosenToken) : text.firstChild);
    if (event.key === "Escape") chooseToken(null);
  };
  return (scores) => {
    const piece = scores.bytes ? decoder.decode(new Uint8Array(scores.bytes), { stream: true }) : scores.token;
    const token = element("span", "token", piece);
    token.style.setProperty("--doubt", 1 - Math.exp(scores.logprob));
    scoresOf.set(token, scores);
    text.append(token);
  };
}

/** Returns a choice's logprobs in the chat API's shape, whichever API it came from. */
function scoresIn({ logprobs }) {
  if (!logprobs?.tokens) return logprobs?.content ?? [];
  return logprobs.tokens.map((token, i) => ({
    token,
    logprob: logprobs.token_logprobs[i],
    top_logprobs: Object.entries(logprobs.top_logprobs[i])
      .map(([other, logprob]) => ({ token: other, logprob }))
      .sort((a, b) => b.logprob - a.logprob),
  }));
}
