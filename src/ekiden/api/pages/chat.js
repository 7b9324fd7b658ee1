// The chat box. A model with no chat template continues the text instead.

const chat = { history: [], hasTemplate: true, running: null };

async function ask(question) {
  const user = { role: "user", content: question }, history = chat.history;
  const thought = make("small"), text = make("span"), note = make("small");
  const log = byId("messages");
  log.append(make("div", "message user", question), make("div", "message assistant", thought, text, note));
  chat.running = new AbortController();
  byId("send").textContent = "Stop";
  const [path, fields] = chat.hasTemplate
    ? ["v1/chat/completions", { messages: [...history, user] }]
    : ["v1/completions", { prompt: question, max_tokens: 64 }];
  const body = JSON.stringify({ ...fields, stream: true });
  log.scrollTop = log.scrollHeight;
  try {
    const response = await call(path, { method: "POST", body, signal: chat.running.signal });
    for await (const choice of choices(response)) {
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
      thought.append(choice.delta?.reasoning ?? choice.delta?.reasoning_content ?? "");
      text.append(choice.delta?.content ?? choice.text ?? "");
      if (choice.finish_reason === "length") note.textContent = "Cut off at the token limit.";
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    note.append(stopped ? "Stopped." : make("span", "error", error.message));
  }
  if (text.textContent) history.push(user, { role: "assistant", content: text.textContent });
  chat.running = null;
  byId("send").textContent = "Send";
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
  throw new Error("The connection closed before the answer had ended.");
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value;
  if (chat.running) {
    chat.running.abort();
  } else if (question.trim()) {
    byId("question").value = "";
    ask(question);
  }
});

byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!chat.running) byId("ask").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  chat.running?.abort();
  chat.history = [];
  byId("messages").replaceChildren();
});
