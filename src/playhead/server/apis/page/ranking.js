// For a model that writes no text: ranks documents for a query, by embeddings or by a reranker.

const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

function startRanking(embeds) {
  const documents = () => byId("documents").value.split("\n").filter((line) => line.trim());

  function request() {
    const [model, query] = [selects[0].value, byId("query").value];
    if (embeds) return ["v1/embeddings", { model, input: [query, ...documents()] }];
    return ["v1/rerank", { model, query, documents: documents() }];
  }

  function scored(reply) {
    if (!embeds) return reply.results.map((each) => [each.index, each.relevance_score]);
    const [query, ...others] = reply.data.map((each) => each.embedding);
    return others.map((vector, index) => [index, cosine(query, vector)]);
  }

  byId("ranking").onsubmit = async (event) => {
    event.preventDefault();
    const [texts, sentAt] = [documents(), performance.now()];
    try {
      const reply = await callJson(...request());
      const ranked = scored(reply).sort((a, b) => b[1] - a[1]);
      // Some rerankers give logits.
      const areShares = ranked.every(([, score]) => Math.abs(score) <= 1.001);
      const share = (score) => (areShares ? Math.max(0, score) : 1 / (1 + Math.exp(-score)));
      byId("ranked").replaceChildren(...ranked.map(([i, score]) => bar(texts[i], score.toFixed(3), share(score))));
      const size = embeds ? `, ${number(reply.data[0].embedding.length)} dimensions` : "";
      byId("ranking-stats").textContent = `${number(reply.usage.total_tokens)} tokens in ${number(performance.now() - sentAt)} ms${size}.`;
    } catch (error) {
      byId("ranked").replaceChildren(element("li", "problem", error.message));
    }
  };

  byId("purpose").textContent = embeds
    ? "It turns texts into embeddings. Rank some by the cosine between theirs and a query's."
    : "It is a reranker: it scores how well each document answers a query.";
  byId("ranking").hidden = false;
  offerSnippets(request);
}
