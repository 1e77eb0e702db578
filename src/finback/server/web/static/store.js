// Chats, unsent text and settings in localStorage. Each chat has a key of its own, so that
// neither damage nor another tab's writing reaches the others. What cannot be read is never
// overwritten.

import { attempt } from "./dom.js";
import { DEFAULT_SETTINGS, VERSIONS, newChat, parse } from "./format.js";

const PREFIX = "finback.";
const CHAT = `${PREFIX}chat.`;
const UNSAVED = `${PREFIX}unsaved.`;
const DRAFT = `${PREFIX}draft.`;
const SETTINGS = `${PREFIX}settings`;

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

const keys = () => attempt(() => Object.keys(localStorage), []).filter((k) => k.startsWith(PREFIX));
const read = (key) => attempt(() => localStorage.getItem(key), null);
const write = (key, text) => attempt(() => (localStorage.setItem(key, text), true), false);
const erase = (key) => attempt(() => localStorage.removeItem(key));

export const isDraftKey = (key) => key?.startsWith(DRAFT);

export class Chat {
  /** The text that this tab last read or wrote. */
  stored = null;
  unsaved = false;
  /** The AbortController of the reply being written, if there is one. */
  running = null;

  constructor(id = newId(), data = newChat()) {
    this.id = id;
    this.data = data;
  }

  get title() {
    const { prompt, files } = this.data.turns[0];
    const text = this.data.title ?? (prompt.trim() || files[0]?.name || "Untitled");
    return [...text.slice(0, 160)].slice(0, 80).join("");
  }

  /** Whether another tab has deleted this chat. */
  get gone() {
    return this.stored !== null && read(CHAT + this.id) === null;
  }

  /** Whether this tab has changes to this chat that are not stored. */
  get ahead() {
    return this.unsaved || this.running !== null;
  }
}

export class Chats {
  #byId = new Map();
  /** How many stored chats are damaged or from a newer version. */
  unreadable = 0;

  get(id) {
    return this.#byId.get(id);
  }

  get all() {
    return [...this.#byId.values()].sort((a, b) => b.data.updated - a.data.updated);
  }

  /** Loads what other tabs have written. */
  load() {
    const found = new Map();
    this.unreadable = 0;
    for (const key of keys().filter((key) => key.startsWith(CHAT))) {
      const id = key.slice(CHAT.length);
      const chat = this.get(id) ?? new Chat(id);
      const text = read(key);
      if (text !== chat.stored && !chat.ahead) {
        const { value } = parse(text, "chat");
        if (!value) {
          this.unreadable += 1;
          continue;
        }
        Object.assign(chat, { data: value, stored: text });
      }
      found.set(id, chat);
    }
    for (const chat of this.#byId.values()) {
      if (chat.gone) chat.running?.abort();
      else if (chat.ahead) found.set(chat.id, chat);
    }
    this.#byId = found;
  }

  /**
   * Saves a chat. If another tab changed it meanwhile, both are kept and this one gets a new id.
   */
  save(chat) {
    if (chat.gone) {
      this.load();
      return {};
    }
    const current = read(CHAT + chat.id);
    const forked = current !== null && current !== chat.stored;
    if (forked) {
      this.#byId.delete(chat.id);
      Object.assign(chat, { id: newId(), stored: null });
    }
    const text = JSON.stringify(chat.data);
    chat.unsaved = !write(CHAT + chat.id, text);
    if (!chat.unsaved) chat.stored = text;
    this.#byId.set(chat.id, chat);
    if (forked) this.load();
    return { forked };
  }

  /** Deletes a chat. Saving it afterwards restores it. */
  remove(chat) {
    this.load(); // so that a restored chat has another tab's latest changes
    this.#byId.delete(chat.id);
    if (parse(read(CHAT + chat.id), "chat").value) erase(CHAT + chat.id);
    chat.stored = null;
  }

  /** Imports a download's chats that this browser lacks, and its settings if there are none. */
  restore(download) {
    const here = new Set(this.all.map((chat) => JSON.stringify(chat.data)));
    const counts = { added: 0, known: 0, unreadable: 0 };
    for (const [key, entry] of Object.entries(download)) {
      const text = JSON.stringify(entry);
      if (key === SETTINGS && read(key) === null && parse(text, "settings").value) write(key, text);
      if (!key.startsWith(CHAT) && !key.startsWith(UNSAVED)) continue;
      const { value } = parse(text, "chat");
      const kind = !value ? "unreadable" : here.has(JSON.stringify(value)) ? "known" : "added";
      counts[kind] += 1;
      if (kind !== "added") continue;
      here.add(JSON.stringify(value));
      this.save(new Chat(newId(), value));
    }
    return counts;
  }

  /** Returns all data as JSON by key, including unsaved data. Invalid JSON is kept as text. */
  dump() {
    const entries = keys().map((key) => [key, attempt(() => JSON.parse(read(key)), read(key))]);
    for (const chat of this.all) if (chat.ahead) entries.push([UNSAVED + chat.id, chat.data]);
    return JSON.stringify(Object.fromEntries(entries), null, 2);
  }
}

/** The unsent text and attachments of each chat, by its id. */
export class Drafts {
  #unsaved = new Map();

  get(id) {
    const { text = "", files = [] } = this.#unsaved.get(id) ?? parse(read(DRAFT + id), "draft").value ?? {};
    return { text, files };
  }

  set(id, { text = "", files = [] } = {}) {
    const draft = { version: VERSIONS.draft, text, files };
    this.#unsaved.delete(id);
    if (!text && !files.length) erase(DRAFT + id);
    else if (!write(DRAFT + id, JSON.stringify(draft))) this.#unsaved.set(id, draft);
  }

  get unsaved() {
    return this.#unsaved.size > 0;
  }
}

export class Settings {
  /** Changes that could not be stored. */
  #unsaved = {};

  get values() {
    return { ...DEFAULT_SETTINGS, ...parse(read(SETTINGS), "settings").value, ...this.#unsaved };
  }

  /** Applies changes, and returns whether they were stored. */
  change(changes) {
    Object.assign(this.#unsaved, changes);
    const old = read(SETTINGS);
    const fault = old === null ? null : parse(old, "settings").fault;
    if (fault === "newer") return false;
    if (fault === "damaged" && !write(`${PREFIX}damaged.${newId()}`, old)) return false;
    if (!write(SETTINGS, JSON.stringify(this.values))) return false;
    this.#unsaved = {};
    return true;
  }
}
