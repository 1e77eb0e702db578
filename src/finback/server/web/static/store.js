// Chats and settings in localStorage. Each chat has a key of its own, so that neither damage nor
// another tab's writing reaches the others. What cannot be read is never overwritten.

import { attempt } from "./dom.js";
import { DEFAULT_SETTINGS, isChat, isSettings, newChat, parse } from "./format.js";

const PREFIX = "finback.";
const CHAT = `${PREFIX}chat.`;
const SETTINGS = `${PREFIX}settings`;

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

const keys = () => attempt(() => Object.keys(localStorage), []).filter((k) => k.startsWith(PREFIX));
const read = (key) => attempt(() => localStorage.getItem(key), null);
const write = (key, text) => attempt(() => (localStorage.setItem(key, text), true), false);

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
    return [...this.data.turns[0].prompt.trim().slice(0, 160)].slice(0, 80).join("");
  }

  /** Whether this tab holds something that the store lacks. */
  get ahead() {
    return this.unsaved || this.running !== null;
  }
}

export class Chats {
  #byId = new Map();
  /** How many stored chats are damaged or newer. */
  unreadable = 0;

  get(id) {
    return this.#byId.get(id);
  }

  get all() {
    return [...this.#byId.values()].sort((a, b) => b.data.updated - a.data.updated);
  }

  /** Takes in what other tabs wrote. */
  load() {
    const found = new Map();
    this.unreadable = 0;
    for (const key of keys().filter((key) => key.startsWith(CHAT))) {
      const id = key.slice(CHAT.length);
      const chat = this.get(id) ?? new Chat(id);
      const text = read(key);
      if (text !== chat.stored && !chat.ahead) {
        const { value } = parse(text, isChat);
        if (!value) {
          this.unreadable += 1;
          continue;
        }
        Object.assign(chat, { data: value, stored: text });
      }
      found.set(id, chat);
    }
    for (const chat of this.#byId.values()) if (chat.ahead) found.set(chat.id, chat);
    this.#byId = found;
  }

  /** If another tab changed the chat meanwhile, both stay: this one takes a new id. */
  save(chat) {
    const current = read(CHAT + chat.id);
    const forked = current !== null && current !== chat.stored;
    if (forked) {
      this.#byId.delete(chat.id);
      chat.id = newId();
    }
    const text = JSON.stringify(chat.data);
    chat.unsaved = !write(CHAT + chat.id, text);
    if (!chat.unsaved) chat.stored = text;
    this.#byId.set(chat.id, chat);
    if (forked) this.load();
    return { forked };
  }

  remove(chat) {
    this.#byId.delete(chat.id);
    if (read(CHAT + chat.id) === chat.stored) attempt(() => localStorage.removeItem(CHAT + chat.id));
    this.load();
  }

  /** Everything as JSON, by key: also what did not fit, and as text what is not JSON. */
  dump() {
    const entries = keys().map((key) => [key, attempt(() => JSON.parse(read(key)), read(key))]);
    for (const chat of this.all) if (chat.ahead) entries.push([`${PREFIX}unsaved.${chat.id}`, chat.data]);
    return JSON.stringify(Object.fromEntries(entries), null, 2);
  }
}

export class Settings {
  /** Changes that the store did not take. */
  #unsaved = {};

  get values() {
    return { ...DEFAULT_SETTINGS, ...parse(read(SETTINGS), isSettings).value, ...this.#unsaved };
  }

  /** Returns whether the change will outlast this page. */
  change(changes) {
    Object.assign(this.#unsaved, changes);
    const old = read(SETTINGS);
    const fault = old === null ? null : parse(old, isSettings).fault;
    if (fault === "newer") return false;
    if (fault === "damaged" && !write(`${PREFIX}damaged.${newId()}`, old)) return false;
    if (!write(SETTINGS, JSON.stringify(this.values))) return false;
    this.#unsaved = {};
    return true;
  }
}
