// Asks the server what it serves, and shows the view that fits.

try {
  await listModels(); // Alone, since it may have to ask for the key.
  const [info, properties] = await Promise.all([callJson("server_info"), callJson("props")]);
  document.title = `${info.served_model_name} · Playhead`;
  const facts = [`v${info.version}`, info.device, `${number(info.context_length)} tokens of context`];
  byId("facts").textContent = facts.filter(Boolean).join(" · ");
  for (const each of document.querySelectorAll(".address")) each.textContent = `${origin}v1`;
  byId("models").hidden = false;
  addEventListener("focus", () => listModels().catch(() => {})); // The next request shows any error.
  if (info.is_generation) startChat(Boolean(properties.chat_template), info.max_logprobs);
  else startRanking(info.pooling_task === "embed");
} catch (error) {
  byId("problem").textContent = `${error.message} Reload to try again.`;
  byId("problem").hidden = false;
}
