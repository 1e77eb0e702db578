// The stored format. A change that an older page would misread needs a new version.

export const VERSION = 1;

/** The settings that go into a request under their own names, unless they are null or absent. */
export const SAMPLING = ["temperature", "top_p", "max_tokens", "think_budget", "seed"];

export const DEFAULT_SETTINGS = {
  version: VERSION,
  system: "",
  ...Object.fromEntries(SAMPLING.map((name) => [name, null])),
  think: true,
  theme: "system",
};

export const newChat = () => ({ version: VERSION, updated: Date.now(), turns: [] });

/** Each retry adds a reply; `shown` is the one that the conversation goes on from. */
export const newTurn = (prompt) => ({ prompt, replies: [], shown: 0 });

export const newReply = () => ({
  reasoning: "",
  content: "",
  // "stop" or "length" from the server, "stopped" by the user, "error", or still this.
  finish: "unfinished",
  error: null,
  thinking_seconds: null,
  thinking_ended: null,
  tokens: null,
  tokens_per_second: null,
});

const isText = (value) => typeof value === "string";
const isFigure = (value) => value === null || Number.isFinite(value);

const isReply = (reply) =>
  [reply?.reasoning, reply?.content, reply?.finish].every(isText) &&
  (reply.error === null || isText(reply.error)) &&
  [reply.thinking_seconds, reply.tokens, reply.tokens_per_second].every(isFigure);

const isTurn = (turn) =>
  isText(turn?.prompt) &&
  Array.isArray(turn.replies) &&
  turn.replies.every(isReply) &&
  Number.isInteger(turn.shown) &&
  turn.shown in turn.replies;

export const isChat = (chat) =>
  Number.isFinite(chat.updated) &&
  Array.isArray(chat.turns) &&
  chat.turns.length > 0 &&
  chat.turns.every(isTurn);

export const isSettings = (settings) =>
  isText(settings.system) &&
  SAMPLING.every((name) => isFigure(settings[name] ?? null)) &&
  typeof settings.think === "boolean" &&
  ["system", "light", "dark"].includes(settings.theme);

/** Gives `{value}`, or `{fault}` with "newer" or "damaged". */
export function parse(text, isValid) {
  try {
    const value = JSON.parse(text);
    if (value.version > VERSION) return { fault: "newer" };
    if (value.version === VERSION && isValid(value)) return { value };
  } catch {}
  return { fault: "damaged" };
}
