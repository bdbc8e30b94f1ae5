// Calls Vertex AI with an SDK and its default settings, and prints each answer's text.

const assert = require("node:assert");

const models = {
  async *claude() {
    const { messages } = new (require("@anthropic-ai/vertex-sdk").AnthropicVertex)();
    const call = {
      model: "claude-haiku-4-5@20251001",
      messages: [{ role: "user", content: "Hi" }],
    };
    yield (await messages.create({ ...call, max_tokens: 1000 })).content[0].text;
    yield messages.stream({ ...call, max_tokens: 1000 }).finalText();
    assert((await messages.countTokens(call)).input_tokens > 0);
  },

  async *gemini() {
    const { models } = new (require("@google/genai").GoogleGenAI)({});
    const call = { model: "gemini-3.5-flash-lite", contents: "Hi" };
    yield (await models.generateContent(call)).text;
    const chunks = await models.generateContentStream(call);
    yield (await Array.fromAsync(chunks, (chunk) => chunk.text)).join("");
    assert((await models.countTokens(call)).totalTokens > 0);
  },
};

(async () => {
  for await (const text of models[process.argv[2]]()) console.log(text);
})();
